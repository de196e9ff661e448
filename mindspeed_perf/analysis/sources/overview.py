"""What the roll-ups tell of all the steps of a long run: totals, peaks and outliers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import List, Tuple

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import float_or_none, median, ratio
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.run_notes import RareStalls
from mindspeed_perf.analysis.sources.step_file import StepFile
from mindspeed_perf.schema.rollups import ROLLUP_FIELDS, Rollup

#: Each launch, with those of its steps that count, sorted.
CountedSteps = List[Tuple[RecordedLaunch, Array]]
_SLOWEST_KEPT, _HIGHEST_LOSSES_KEPT = 24, 8
STALL_FACTOR = 3
_ROLLUP = np.dtype([(name, "<" + code) for name, code in ROLLUP_FIELDS])


@dataclass(frozen=True)
class Totals:
    """Over every step that a sample stands for."""

    steps: int
    mean_step_ms: float
    samples_per_second: float | None
    tokens_per_second: float | None


def peak_memory_steps(counted: CountedSteps) -> list[int]:
    """The steps in which each stage's peaks were highest."""
    highest: dict[tuple[int, str], tuple[float, int]] = {}
    for launch, steps in counted:
        for log in launch.logs.values():
            for name in ("peak_allocated_bytes", "peak_reserved_bytes"):
                for peak in _highest(_file(launch, log.place.rank).blocks, name, steps, 1):
                    key = (log.place.stage, name)
                    highest[key] = max(highest.get(key, peak), peak)
    # A launch's last step too: the highest of its block may have been redone by the next launch.
    return [step for _, step in highest.values()] + [int(steps[-1]) for _, steps in counted]


def step_rollups(counted: CountedSteps) -> Array:
    """Ranks end every step together, so one rank's times stand for the job's."""
    parts = []
    for launch, steps in counted:
        # The last stage has the loss.
        log = max(launch.logs.values(), key=lambda log: (log.step_count, log.place.stage, -log.place.rank))
        parts.append(rollups_of(_file(launch, log.place.rank), steps))
    return np.concatenate(parts)


def totals(counted: CountedSteps, rollups: Array, tokens_per_step: float) -> Totals:
    seconds, timed_steps = rollups["step_ms"].sum() / 1e3, rollups["timed_steps"].sum()
    batched = np.isfinite(rollups["samples"])
    return Totals(
        sum(len(steps) for _, steps in counted),
        ratio(seconds * 1e3, timed_steps),
        float_or_none(ratio(rollups["samples"][batched].sum(), rollups["step_ms"][batched].sum() / 1e3)),
        float_or_none(ratio(tokens_per_step * timed_steps, seconds)),
    )


def outliers(rollups: Array, steps: Array) -> list[int]:
    """The slowest of those steps, and those with the highest losses."""
    slowest = _highest(rollups, "step_ms", steps, _SLOWEST_KEPT)
    return [step for _, step in slowest + _highest(rollups, "loss", steps, _HIGHEST_LOSSES_KEPT)]


def _file(launch: RecordedLaunch, rank: int) -> StepFile:
    file = launch.logs[rank].file
    assert file is not None
    return file


def _highest(rollups: Array, name: str, steps: Array, most: int) -> list[tuple[float, int]]:
    """Values with their steps, of the roll-ups whose highest is among the steps."""
    values, at = rollups[f"highest_{name}"], rollups[f"step_of_{name}"]
    among = np.searchsorted(steps, at, side="right") > np.searchsorted(steps, at)
    chosen = np.flatnonzero(among & (values > -math.inf))
    chosen = chosen[np.argsort(-values[chosen], kind="stable")[:most]]
    return list(zip(values[chosen].tolist(), at[chosen].tolist()))


def _counted_in_blocks(file: StepFile, steps: Array) -> tuple[Array, Array]:
    return np.searchsorted(steps, file.blocks["first_step"]), np.searchsorted(steps, file.last_steps, "right")


def rollups_of(file: StepFile, steps: Array) -> Array:
    """Of just those steps: a block that has others too is rolled up again."""
    begins, ends = _counted_in_blocks(file, steps)
    complete = ends - begins >= file.blocks["steps"]
    rollups = file.blocks[complete][list(_ROLLUP.names or ())].tolist()
    for block in np.flatnonzero(~complete & (ends > begins)):
        rollup = Rollup()
        for line in file.lines(steps[begins[block] : ends[block]]):
            rollup.add(line)
        rollups.append(rollup.values())
    return np.array(rollups, _ROLLUP)


def mean_tokens(counted: CountedSteps) -> float:
    """The ranks of a replica read the same batch. A block that counts in part adds that share of its sum."""
    tokens = steps_with_tokens = 0.0
    for launch, steps in counted:
        by_replica: dict[int, float] = {}
        for rank, log in launch.logs.items():
            file = _file(launch, rank)
            begins, ends = _counted_in_blocks(file, steps)
            share = np.minimum((ends - begins) / file.blocks["steps"], 1)
            own = ratio(
                (share * file.blocks["tokens"]).sum(), (share * file.blocks["steps_with_tokens"]).sum()
            )
            if not math.isnan(own):
                by_replica[log.place.dp_rank] = max(own, by_replica.get(log.place.dp_rank, own))
        if len(by_replica) >= launch.first.place.dp_size:
            tokens += sum(by_replica.values()) * len(steps)
            steps_with_tokens += len(steps)
    return ratio(tokens, steps_with_tokens)


def rare_stalls(rollups: Array) -> list[Note]:
    # Without its slowest step, so that a stall in every block does not pass for the usual.
    rest = rollups[rollups["timed_steps"] > 1]
    usual_ms = float(median((rest["step_ms"] - rest["highest_step_ms"]) / (rest["timed_steps"] - 1)))
    stalled = rollups[rollups["highest_step_ms"] > STALL_FACTOR * usual_ms]
    if not len(stalled):
        return []
    slowest = stalled[stalled["highest_step_ms"].argmax()]
    share = ratio((stalled["highest_step_ms"] - usual_ms).sum(), rollups["step_ms"].sum())
    step, step_ms = int(slowest["step_of_step_ms"]), float(slowest["highest_step_ms"])
    return [RareStalls(len(stalled), step, step_ms, usual_ms, share)]
