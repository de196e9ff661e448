"""A pair of pipeline neighbours, or a data-parallel group, whose transfers are slower than their like."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.case import Case, Finding
from mindspeed_perf.analysis.causes.layers import layers_per_stage, whole
from mindspeed_perf.analysis.simulation.model import Model, group_ids
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.units import attribute
from mindspeed_perf.schema.spans import SpanKind

_LEAST_FACTOR = 2.0
# Stages hold different amounts of parameters, and a trace does not say how many.
_LEAST_FACTOR_ACROSS_STAGES = 3.0
_FEWEST_TRANSFERS = 4


class _Path(NamedTuple):
    columns: Array
    events: Array
    #: Transfer times, from the moment that all sides had arrived.
    times_ms: Array
    #: Paths of one family should be equally quick, after dividing by their size.
    family: object
    size: float = 1.0


def find(case: Case) -> list[Finding]:
    if case.model is None:
        return []
    pairs = _judge(case, list(_pairs(case, case.model)), _LEAST_FACTOR, "Pipeline transfers between")
    shards = len({place.tp_rank for place in case.run.ranks})
    # An overlapped sync shows only its exposed part, which differs by stage for good reasons.
    overlapped = case.run.arguments.get("overlap_grad_reduce") or (
        case.run.trace is not None and "separate-grads-all-reduce" in case.run.trace.optypes
    )
    groups = [] if overlapped and shards == 1 else list(_groups(case, case.model, by_stage=bool(overlapped)))
    least = _LEAST_FACTOR if overlapped else _LEAST_FACTOR_ACROSS_STAGES
    return pairs + _judge(case, groups, least, "Gradient syncs among")


def _members(groups: Array) -> list[Array]:
    return (
        np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
        if len(groups)
        else []
    )


def _pairs(case: Case, model: Model) -> Iterator[_Path]:
    links = model.links
    low, high = np.minimum(links.sender, links.receiver), np.maximum(links.sender, links.receiver)
    for members in _members(group_ids(low, high)):
        columns, events = np.array([low[members[0]], high[members[0]]]), links.event[members]
        seen = links.seen[members]
        if seen.sum() < _FEWEST_TRANSFERS:
            continue
        # Transfers that nobody was seen waiting for still count in a link's favour.
        times_ms = model.delays[events][seen] if case.run.trace else model.delays[events].ravel()
        # A link between hosts is slower than one inside a host by design.
        yield _Path(columns, events, times_ms, len(case.hosts(columns)) > 1)


def _groups(case: Case, model: Model, by_stage: bool) -> Iterator[_Path]:
    events = np.flatnonzero(model.kind == SpanKind.GRAD_SYNC)
    stage, shard = case.stage_of[model.column[events]], attribute(case.run, "tp_rank")[model.column[events]]
    for members in _members(group_ids(stage, shard)):
        columns, own = np.unique(model.column[events[members]]), int(stage[members[0]])
        if len(columns) > 1:
            # The quickest member's time, since the others may have come early and waited.
            by_rank = [
                model.delays[events[members][model.column[events[members]] == c]].sum(axis=0) for c in columns
            ]
            family = (len(case.hosts(columns)) > 1, own if by_stage else None)
            yield _Path(columns, events[members], np.min(by_rank, axis=0), family, _parameters(case, own))


def _parameters(case: Case, stage: int) -> float:
    """Roughly, in layers."""
    layers, hidden = layers_per_stage(case.run), whole(case.run, "hidden_size")
    if layers is None or hidden is None:
        return 1.0
    embedding = (whole(case.run, "padded_vocab_size") or 0) / (12 * hidden)
    return layers[stage] + embedding * (stage in (0, len(layers) - 1))


def _judge(case: Case, paths: list[_Path], least_factor: float, what: str) -> list[Finding]:
    assert case.model is not None
    paths = [path for path in paths if len(path.times_ms) >= _FEWEST_TRANSFERS]
    usual = np.array([np.median(path.times_ms) / path.size for path in paths])
    families = [path.family for path in paths]
    family_of = np.array([families.index(family) for family in families])
    slow = []
    for index, path in enumerate(paths):
        peers = np.delete(usual, index)[np.delete(family_of, index) == family_of[index]]
        normal_ms = float(np.median(peers)) * path.size if len(peers) else np.inf
        # Its quicker transfers must be slow too, or it is noise.
        if np.percentile(path.times_ms, 25) > least_factor * normal_ms > 0:
            slow.append((usual[index] * path.size / normal_ms, path, normal_ms))
    if not slow:
        return []
    events = np.concatenate([path.events for _, path, _ in slow])
    share = np.concatenate([np.full(len(path.events), 1 - 1 / factor) for factor, path, _ in slow])
    gain = case.price(events, case.model.delays[events] * share[:, None])
    if gain < case.least_gain:
        return []
    factor, worst, normal_ms = max(slow, key=lambda entry: entry[0])
    columns = np.unique(np.concatenate([path.columns for _, path, _ in slow]))
    evidence = (
        f"{what} {case.who(worst.columns)} take {factor * normal_ms:,.1f} ms once all sides are there, "
        f"against {normal_ms:,.1f} ms elsewhere."
        + (f" {len(slow) - 1} more are slow too." if len(slow) > 1 else "")
    )
    advice = f"Test the network or interconnect between {case.who(columns)}, or move the job off those hosts."
    figures = {"factor": round(float(factor), 2), "hosts": case.hosts(columns)}
    return [Finding("slow_link", case.ranks(columns), case.stage(columns), gain, evidence, advice, figures)]
