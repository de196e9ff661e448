"""One step's spans from all ranks, on one clock, with each send matched to its receive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis import clocks
from mindspeed_perf.analysis.parallel import in_processes
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.figures import SPAN_PLACE
from mindspeed_perf.analysis.sources.rank_log import SPAN_DTYPE, Array, Place, RankLog, are_sound
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import LAUNCH_ONLY, RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV, SpanKind

#: From this many on, other processes ask the disk for the spans while this one reads them.
_MANY_READS = 8192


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
        if spans_of(run, rows[middle], column) is None:
            low = middle + 1
        else:
            high = middle
    return rows[low:]


def load_timeline(run: StepTable, row: int) -> Timeline | None:
    """None if no rank has span detail for that step."""
    return build_timeline(run, row, span_records(run, [row])[0])


def span_records(run: StepTable, rows: Sequence[int]) -> list[list[bytes]]:
    """By row and column: the spans as stored. For several rows at once, each file is opened only once."""
    records = [[b""] * len(run.ranks) for _ in rows]
    every_place = np.stack([run.table[name][rows].T for name in SPAN_PLACE], axis=-1)
    for launch in np.unique(run.launch_of[rows]):
        own, logs = np.flatnonzero(run.launch_of[rows] == launch).tolist(), run.launches[launch].logs
        reads: list[tuple[int, RankLog, list[Place]]] = [
            (column, logs[rank.rank], places)
            for column, (rank, places) in enumerate(zip(run.ranks, every_place[:, own].tolist()))
            if rank.rank in logs
        ]
        asked = in_processes(_ask_for_spans, reads, is_much=len(reads) * len(own) >= _MANY_READS)
        for _, (column, log, places) in zip(asked, tracked(reads, Work.READING_RANKS)):
            for index, found in zip(own, log.span_records(places)):
                records[index][column] = found
    return records


def _ask_for_spans(reads: Sequence[tuple[int, RankLog, list[Place]]]) -> list[None]:
    for _, log, places in reads:
        log.ask_for_spans(places)
    return [None] * len(reads)


def build_timeline(run: StepTable, row: int, records: list[bytes]) -> Timeline | None:
    """Takes the row's part of `span_records`, and empties it to free its memory."""
    spans = np.frombuffer(bytearray().join(records), SPAN_DTYPE)
    column = np.repeat(np.arange(len(records)), [len(own) // SPAN_DTYPE.itemsize for own in records])
    records.clear()
    sound = are_sound(spans)
    if not sound.all():
        spans, column = spans[sound], column[sound]
    if not len(spans):
        return None
    began_s = run.table["start_s"][row]
    origin_s = float(began_s[column[0]])
    has_spans = np.bincount(column, minlength=len(run.ranks)) > 0
    begin_ms = np.where(has_spans, (began_s - origin_s) * 1e3, np.nan)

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
    span_shift_ms = shift_ms[column]
    start_ms += span_shift_ms
    end_ms += span_shift_ms
    step = int(run.steps[row])
    return Timeline(
        step, ranks, names, origin_s, begin_ms + shift_ms, spans, column, start_ms, end_ms, on_host, messages
    )


def timer_ms(run: StepTable, row: int, column: int, name: str) -> float:
    """A rank's device time in the timer of that name, in one step. NaN if it is not recorded."""
    log = run.launches[run.launch_of[row]].logs.get(run.ranks[column].rank)
    spans = spans_of(run, row, column)
    if log is None or spans is None or name not in log.names:
        return np.nan
    return float(spans["device_ms"][spans["name"] == log.names.index(name)].sum())


def spans_of(run: StepTable, row: int, column: int) -> Array | None:
    log = run.launches[run.launch_of[row]].logs.get(run.ranks[column].rank)
    place = (run.table[name][row, column] for name in SPAN_PLACE)
    return None if log is None else log.spans(*place)


def ordinals(groups: Array) -> Array:
    """Each entry's place among the earlier entries with the same value."""
    order = np.argsort(groups, kind="stable")
    ranked, counting = groups[order], np.arange(len(groups))
    is_first = np.ones(len(groups), dtype=bool)
    is_first[1:] = ranked[1:] != ranked[:-1]
    places = np.empty(len(groups), dtype=np.int64)
    places[order] = counting - np.maximum.accumulate(counting * is_first)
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
    # Copies, since each pass over one field of the records would fetch all of them.
    kind, flags = spans["kind"].copy(), spans["flags"].copy()

    def side(direction: int) -> tuple[Array, Array, Array]:
        goes = (flags & direction) > 0
        posted = np.flatnonzero(goes & (kind == SpanKind.P2P))
        place = ordinals(column[posted])
        waits = np.flatnonzero(goes & (kind == SpanKind.P2P_WAIT))
        waited = look_up(
            (column[waits] << 32) + spans["detail"][waits], waits, (column[posted] << 32) + place
        )
        return posted, place, np.where(flags[posted] & LAUNCH_ONLY, waited, posted)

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
