"""A rank, or a group of coupled ranks, that computes more slowly than its peers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.case import Case, Finding, step_noise
from mindspeed_perf.analysis.causes.layers import layers_are_alike, layers_per_stage
from mindspeed_perf.analysis.numbers import largest, mean, median, robust_std
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans

_LEAST_EXCESS = np.log(1.04)
_LEAST_EXCESS_WITHOUT_PEERS = np.log(1.15)
_LEAST_EXCESS_ALONE = np.log(2.0)
_NOISE_MULTIPLE = 3.0
_FEWEST_STEPS = 3
# The optimizer's update holds no collective, so a rank's time there is its own.
_LOCAL_WORK = "optimizer-inner-step"
_LOCAL_EXCESS = 1.2


class _Suspect(NamedTuple):
    unit: int
    factor: float
    #: Its place among the analysed steps; 0 if it was slow throughout.
    onset: int
    compared_with: str


def find(case: Case) -> list[Finding]:
    suspects = sorted(_suspects(case), key=lambda suspect: -suspect.factor)
    if not suspects:
        return []
    worst = suspects[0]
    factors = np.ones(len(case.unit_stage))
    factors[[suspect.unit for suspect in suspects]] = [suspect.factor for suspect in suspects]
    compute_ms = mean(case.unit_compute_ms[worst.onset :, worst.unit])
    rough, gain = compute_ms * (1 - 1 / worst.factor) / max(case.step_ms, compute_ms), None
    if case.model is not None and case.model.rows[-1] >= case.rows[worst.onset]:
        events, work_ms = case.compute
        saved_ms = work_ms * (1 - 1 / factors[case.unit_of[case.model.column[events]]])[:, None]
        gain = case.price(events, saved_ms, since_row=case.rows[worst.onset])
    if not (rough if gain is None else gain) >= case.least_gain:
        return []

    columns = np.flatnonzero(factors[case.unit_of] > 1)
    since = int(case.run.steps[case.rows[worst.onset]])
    when = f"from step {since}" if worst.onset else "in all analysed steps"
    evidence = (
        f"Compute on {case.who(columns)} takes {'up to ' * (len(suspects) > 1)}{worst.factor:.2f} times "
        f"as long as {worst.compared_with}, {when}, waits left out."
    )
    if len(columns) > len(suspects):
        alone = _slow_on_its_own(case, columns) if len(suspects) == 1 else None
        if alone is None:
            evidence += " Ranks of one TP, CP or EP group wait for each other, so any one may be the cause."
        else:
            columns = np.array([alone])
            evidence += f" Of these, only {case.who(columns)} is also slow in the optimizer's update."
    if case.run.trace is not None:
        evidence += " A traced rank stands for any tensor-parallel peers that were not traced."
    advice = (
        f"Check {case.who(columns)} for throttling, errors or another process, or move the job off that host."
    )
    if case.is_moe:
        advice += " In a MoE model uneven routing can look the same, so check the experts' load first."
    figures = {
        "factor": round(worst.factor, 3),
        "from_step": since,
        "hosts": case.hosts(columns),
        "devices": [case.run.ranks[column].device for column in columns] if case.run.trace is None else [],
    }
    stage = case.stage(columns)
    return [
        Finding("slow_rank", case.ranks(columns), stage, gain, evidence, advice, figures, rough_gain=rough)
    ]


def _suspects(case: Case) -> list[_Suspect]:
    logs = np.log(case.unit_compute_ms)
    suspects = []
    for stage in np.unique(case.unit_stage):
        units = np.flatnonzero(case.unit_stage == stage)
        if len(units) == 1:
            suspects += _without_peers(case, logs, units[0])
            continue
        excess = _beyond_peers(logs[:, units])
        tokens = _beyond_peers(np.log(np.maximum(_unit_tokens(case, units), 1)))
        # More tokens take longer on any device. That is uneven data, not a slow rank.
        excess -= np.maximum(np.nan_to_num(tokens), 0)
        # Devices of one model differ a little for good; many peers show by how much.
        scatter = robust_std(median(excess, axis=0)) if len(units) >= 6 else 0.0
        for unit, series in zip(units, excess.T):
            bar = max(_LEAST_EXCESS, _NOISE_MULTIPLE * step_noise(series), 4 * scatter)
            if largest(series) >= bar and not case.retrying[case.unit_of == unit].any():
                level, onset = _lasting_level(series, bar)
                if level >= bar:
                    suspects.append(
                        _Suspect(int(unit), float(np.exp(level)), onset, "on the stage's other ranks")
                    )
    return suspects


def _beyond_peers(values: Array) -> Array:
    """Each column less the median of the others. Among many, one column does not move the median."""
    count = values.shape[1]
    if count > 8:
        return np.asarray(values - median(values, axis=1)[:, None])
    return np.stack([values[:, own] - median(np.delete(values, own, 1), axis=1) for own in range(count)], 1)


def _unit_tokens(case: Case, units: Array) -> Array:
    """Middle stages read no data, so each unit gets the count of its replica."""
    replica_of = np.array([place.dp_rank for place in case.run.ranks])
    tokens = case.column("tokens")
    replicas = [replica_of[np.argmax(case.unit_of == unit)] for unit in units]
    return np.stack([largest(tokens[:, replica_of == replica], axis=1) for replica in replicas], 1)


def _lasting_level(series: Array, bar: float) -> tuple[float, int]:
    """The level that a series ends on, and where it rose to that; 0 if it did not rise by `bar`."""
    known = np.flatnonzero(np.isfinite(series))
    values = series[known]
    if len(values) < _FEWEST_STEPS:
        return 0.0, 0
    before = np.arange(1, len(values) - _FEWEST_STEPS + 1)
    if len(before):
        sums = np.cumsum(values - values.mean())[before - 1]
        split = before[np.argmax(-sums / np.sqrt(before * (len(values) - before)))]
        level, earlier = float(np.median(values[split:])), float(np.median(values[:split]))
        if (
            level - earlier >= bar
            and earlier < level / 2
            and values[-_FEWEST_STEPS:].min() > (level + earlier) / 2
        ):
            return level, int(known[split])
    return float(np.median(values)), 0


def _without_peers(case: Case, logs: Array, unit: int) -> list[_Suspect]:
    """With one replica, only the unit's own past and stages with the same layers can tell."""
    others = np.delete(logs, unit, 1)
    if others.shape[1]:
        series = logs[:, unit] - median(others - median(others, axis=0), axis=1)
    else:
        tokens = np.log(np.maximum(largest(case.column("tokens"), axis=1), 1))
        series = logs[:, unit] - (tokens if np.isfinite(tokens).all() else np.nan)
    least = _LEAST_EXCESS_WITHOUT_PEERS if others.shape[1] else _LEAST_EXCESS_ALONE
    bar = max(least, 2 * _NOISE_MULTIPLE * step_noise(series))
    series = series - median(series[:_FEWEST_STEPS])
    level, onset = _lasting_level(series, bar)
    if onset >= _FEWEST_STEPS and level >= bar:
        return [_Suspect(int(unit), float(np.exp(level)), onset, "it did before")]

    layers, stage, last = layers_per_stage(case.run), case.unit_stage[unit], case.run.ranks[0].stages - 1
    if layers is None or not layers_are_alike(case.run) or stage in (0, last):
        return []
    # The ends have work beside their layers, so they can only be too slow to serve as a measure.
    per_layer = logs - np.log(np.array(layers)[case.unit_stage])
    series = per_layer[:, unit] - median(np.delete(per_layer, unit, 1), axis=1)
    level = float(median(series))
    if level >= max(_LEAST_EXCESS, _NOISE_MULTIPLE * step_noise(series)):
        return [_Suspect(int(unit), float(np.exp(level)), 0, "the same layers on the other stages")]
    return []


def _slow_on_its_own(case: Case, columns: Array) -> int | None:
    run = case.run
    times: list[list[float]] = []
    for row in rows_with_spans(run, case.rows)[-8:] if run.trace is None else ():
        times.append([])
        for column in columns:
            log = run.launches[run.launch_of[row]].logs.get(run.ranks[column].rank)
            place = (run.table[name][row, column] for name in ("segment", "first_span", "span_count"))
            spans = log.spans(*place) if log is not None and _LOCAL_WORK in log.names else None
            if log is None or spans is None:
                return None
            times[-1].append(spans["device_ms"][spans["name"] == log.names.index(_LOCAL_WORK)].sum())
    if len(times) < _FEWEST_STEPS or not (np.array(times) > 0).all():
        return None
    always_slower = _beyond_peers(np.log(times)).min(axis=0) > np.log(_LOCAL_EXCESS)
    return int(columns[always_slower][0]) if always_slower.sum() == 1 else None
