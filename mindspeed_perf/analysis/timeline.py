"""One step's spans from all ranks, on one clock, with each send matched to its receive."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis import clocks
from mindspeed_perf.analysis.sources.rank_log import SPAN_DTYPE, Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import LAUNCH_ONLY, RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV, SpanKind


@dataclass
class Messages:
    """An entry for each message. All but `forward` are indices of spans; -1 where nobody waited."""

    send_posted: Array
    recv_posted: Array
    send_done: Array
    recv_done: Array
    #: True if it went to the next stage.
    forward: Array


@dataclass
class Timeline:
    """Each array has an entry for each span, rank after rank, in the order in which the spans ended."""

    step: int
    ranks: list[Rank]
    #: By column of `ranks`: the names that `spans["name"]` counts in.
    names: list[list[str]]
    #: Zero on this timeline, in seconds since the epoch on the clock of the first rank's host.
    origin_s: float
    #: By column of `ranks`: when the rank's host began the step. NaN for a rank without spans.
    begin_ms: Array
    #: The records as stored; see SPAN_FIELDS.
    spans: Array
    column: Array
    #: On the device where that was measured, else on the host, and then `on_host` is true.
    start_ms: Array
    end_ms: Array
    on_host: Array
    messages: Messages


def rows_with_spans(run: StepTable, rows: Array) -> Array:
    """Those of the rows whose span detail is still on disk for the first rank. The oldest goes first."""
    rows = rows[np.isfinite(run.table["span_count"][rows]).any(axis=1)]
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) // 2
        column = int(np.flatnonzero(np.isfinite(run.table["span_count"][rows[middle]]))[0])
        if _spans_of(run, rows[middle], column) is None:
            low = middle + 1
        else:
            high = middle
    return rows[low:]


def load_timeline(run: StepTable, row: int) -> Timeline | None:
    """None if no rank has span detail for that step."""
    parts = {column: _spans_of(run, row, column) for column in range(len(run.ranks))}
    found = {column: spans for column, spans in parts.items() if spans is not None and len(spans)}
    if not found:
        return None
    # As bytes, since numpy would compare the record types of thousands of arrays field by field.
    spans = np.frombuffer(bytearray().join(part.tobytes() for part in found.values()), SPAN_DTYPE)
    column = np.repeat(list(found), [len(part) for part in found.values()])
    began_s = run.table["start_s"][row]
    origin_s = float(began_s[next(iter(found))])
    begin_ms = np.where(np.isin(np.arange(len(run.ranks)), list(found)), (began_s - origin_s) * 1e3, np.nan)

    on_host = ~(
        np.isfinite(spans["device_start_ms"]) & np.isfinite(spans["device_ms"]) & (spans["device_ms"] >= 0)
    )
    start_ms = begin_ms[column] + np.where(on_host, spans["host_start_ms"], spans["device_start_ms"])
    end_ms = start_ms + np.where(on_host, spans["host_ms"], spans["device_ms"])
    logs = run.launches[run.launch_of[row]].logs
    names: list[list[str]] = [logs[place.rank].names if place.rank in logs else [] for place in run.ranks]
    ranks = [logs[place.rank].place if place.rank in logs else place for place in run.ranks]
    messages = match_messages(ranks, spans, column)

    awaited = (messages.recv_done >= 0) & ~on_host[messages.send_posted] & ~on_host[messages.recv_done]
    sent, received = messages.send_posted[awaited], messages.recv_done[awaited]
    synced = np.flatnonzero((spans["kind"] == SpanKind.GRAD_SYNC) & ~on_host)
    shift_ms = clocks.shifts_ms(
        ranks,
        step_ends_ms=begin_ms + run.table["train_ms"][row],
        flights=(column[sent], column[received], end_ms[received] - start_ms[sent]),
        sync_ends=(column[synced], end_ms[synced]),
    )
    start_ms, end_ms = start_ms + shift_ms[column], end_ms + shift_ms[column]
    step = int(run.steps[row])
    return Timeline(
        step, ranks, names, origin_s, begin_ms + shift_ms, spans, column, start_ms, end_ms, on_host, messages
    )


def timer_ms(run: StepTable, row: int, column: int, name: str) -> float:
    """A rank's device time in the timer of that name, in one step. NaN if it is not recorded."""
    log = run.launches[run.launch_of[row]].logs.get(run.ranks[column].rank)
    spans = _spans_of(run, row, column)
    if log is None or spans is None or name not in log.names:
        return np.nan
    return float(spans["device_ms"][spans["name"] == log.names.index(name)].sum())


def _spans_of(run: StepTable, row: int, column: int) -> Array | None:
    log = run.launches[run.launch_of[row]].logs.get(run.ranks[column].rank)
    place = (run.table[name][row, column] for name in ("segment", "first_span", "span_count"))
    return None if log is None else log.spans(*place)


def ordinals(groups: Array) -> Array:
    """Each entry's place among the earlier entries with the same value."""
    order = np.argsort(groups, kind="stable")
    ranked = groups[order]
    places = np.empty(len(groups), dtype=np.int64)
    places[order] = np.arange(len(groups)) - np.searchsorted(ranked, ranked)
    return places


def look_up(keys: Array, values: Array, wanted: Array) -> Array:
    """For each wanted key the first of its values, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    places = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[places] == wanted, values[places], -1)


def match_messages(ranks: list[Rank], spans: Array, column: Array) -> Messages:
    """Between two ranks, messages arrive in the order in which they were sent."""
    column_of = {place.rank: index for index, place in enumerate(ranks)}

    def side(direction: int) -> tuple[Array, Array, Array]:
        goes = (spans["flags"] & direction) > 0
        posted = np.flatnonzero(goes & (spans["kind"] == SpanKind.P2P))
        place = ordinals(column[posted])
        waits = np.flatnonzero(goes & (spans["kind"] == SpanKind.P2P_WAIT))
        waited = look_up(
            (column[waits] << 32) + spans["detail"][waits], waits, (column[posted] << 32) + place
        )
        return posted, place, np.where(spans["flags"][posted] & LAUNCH_ONLY, waited, posted)

    parts = []
    for forward, send, receive in ((True, SEND_NEXT, RECV_PREV), (False, SEND_PREV, RECV_NEXT)):
        peers = [place.next_rank if forward else place.prev_rank for place in ranks]
        peer_of = np.array([-1 if peer is None else column_of.get(peer, -1) for peer in peers])
        (sends, send_place, send_done), (recvs, recv_place, recv_done) = side(send), side(receive)
        partner = look_up(
            (column[recvs] << 32) + recv_place,
            np.arange(len(recvs)),
            (peer_of[column[sends]] << 32) + send_place,
        )
        matched, partner = partner >= 0, partner[partner >= 0]
        parts.append(
            (
                sends[matched],
                recvs[partner],
                send_done[matched],
                recv_done[partner],
                np.full(len(partner), forward),
            )
        )
    return Messages(*(np.concatenate(field) for field in zip(*parts)))
