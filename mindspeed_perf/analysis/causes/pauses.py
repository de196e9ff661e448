"""The three causes that stop a rank outright: its loader, the garbage collector and the allocator."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.case import Case, Finding
from mindspeed_perf.analysis.causes.layers import whole
from mindspeed_perf.analysis.numbers import largest, mean
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.summary import step_times_ms

_FULL = 0.97
# One stall, as at an epoch's end, is no pattern.
_FEWEST_STEPS = 2


def find(case: Case) -> list[Finding]:
    return [*_data_wait(case), *_gc_pause(case), *_memory_pressure(case)]


def _cost(case: Case, pause: str, by_rank_ms: Array) -> tuple[float | None, float]:
    """The price of a kind of pause if it can be replayed, and the best estimate either way."""
    worst_ms = np.nan_to_num(largest(by_rank_ms, axis=1))
    rough = float(worst_ms.mean() / case.step_ms)
    if (worst_ms > case.least_gain * case.step_ms / 4).sum() < min(_FEWEST_STEPS, len(worst_ms)):
        return None, 0.0
    model = case.model
    if model is None or rough < case.least_gain / 8:
        return None, rough
    sampled_ms = worst_ms[np.searchsorted(case.rows, model.rows)].mean()
    if sampled_ms < worst_ms.mean() / 4:
        return None, rough  # The sample has missed the steps in which it happens.
    gain = case.price(slice(None), model.pauses[pause]) if pause in model.pauses else 0.0
    # From the sample's share of such pauses to that of all the steps.
    gain = float(
        np.clip(
            gain * worst_ms.mean() / sampled_ms * case.baseline_ms.mean() / case.step_ms, 0, max(gain, rough)
        )
    )
    return gain, gain


def _worst(by_rank: Array) -> Array:
    by_rank = np.nan_to_num(by_rank)
    return np.flatnonzero(by_rank >= by_rank.max() / 3)


def _data_wait(case: Case) -> list[Finding]:
    """By the device's idle time: a loader that keeps ahead of the device costs nothing, however slow."""
    wait_ms = case.column("data_ms")
    gain, estimate = _cost(case, "data", wait_ms)
    if estimate < case.least_gain:
        return []
    columns, most_ms = _worst(mean(wait_ms, axis=0)), float(largest(mean(wait_ms, axis=0)))
    evidence = f"On {case.who(columns)} the device waits up to {most_ms:,.1f} ms a step for the loader."
    workers = whole(case.run, "num_workers")
    remedy = (
        f"Raise --num-workers from {workers or 0}"
        if "num_workers" in case.run.arguments
        else "Add loader workers"
    )
    advice = f"{remedy}, tokenize ahead of time, or move the data to faster storage."
    if len(columns) < np.count_nonzero(mean(wait_ms, axis=0) > 0):
        advice += " Other ranks wait far less, so check these hosts' disks and free cores first."
    figures = {"wait_ms": round(most_ms, 3), "hosts": case.hosts(columns)}
    ranks, stage = case.ranks(columns), case.stage(columns)
    return [Finding("data_wait", ranks, stage, gain, evidence, advice, figures, rough_gain=estimate)]


def _gc_pause(case: Case) -> list[Finding]:
    pause_ms = np.nan_to_num(case.column("host_gc_ms"))
    gain, estimate = _cost(case, "gc", pause_ms)
    if estimate < case.least_gain:
        return []
    together = pause_ms.mean(axis=1).sum() / pause_ms.max(axis=1).sum()
    ours = case.run.header.settings.get("MINDSPEED_PERF_GC") not in (None, "0", "off")
    manual = bool(case.run.arguments.get("manual_gc"))
    if together > 0.7 and (ours or manual or case.run.trace is not None):
        moments = "on all ranks in the same steps"
        advice = "Collect less often" + (
            ": raise --manual-gc-interval." if manual else ": raise MINDSPEED_PERF_GC." * ours or "."
        )
    else:
        moments = (
            "at moments of their own, and all others wait each time" if len(case.run.ranks) > 1 else "often"
        )
        advice = (
            "Set MINDSPEED_PERF_GC=auto, so that all ranks collect in the same steps, seldom and briefly."
        )
        if manual:
            advice = (
                "Something collects beside --manual-gc: look for gc.collect() and gc.enable() in the script."
            )
    # Where any rank may be next, none is to blame, and all that paused are listed.
    columns = _worst(pause_ms.max(axis=0))
    evidence = f"Ranks collect garbage {moments}; the longest total in one step was {pause_ms.max():,.0f} ms."
    figures = {"longest_ms": round(float(pause_ms.max()), 3), "together": round(float(together), 3)}
    ranks, stage = case.ranks(columns), case.stage(columns)
    return [Finding("gc_pause", ranks, stage, gain, evidence, advice, figures, rough_gain=estimate)]


def _memory_pressure(case: Case) -> list[Finding]:
    retries = np.maximum(np.nan_to_num(np.diff(case.column("alloc_retries"), axis=0)), 0)
    retrying = (retries > 0).sum(axis=0) >= _FEWEST_STEPS
    totals = np.array([place.total_bytes or np.nan for place in case.run.ranks])
    filled = np.nan_to_num(largest(case.column("peak_allocated_bytes"), axis=0) / totals)
    cleaning_ms = mean(case.column("host_cleaning_ms"), axis=0)
    gain, estimate = _cost(case, "cleaning", case.column("host_cleaning_ms"))
    chosen, facts = retrying | (filled >= _FULL), []
    if estimate >= case.least_gain:
        chosen[_worst(cleaning_ms)] = True
        facts.append(f"cleaning takes up to {largest(cleaning_ms):,.1f} ms a step")
    else:
        gain = None
    if not chosen.any():
        return []
    if retrying.any():
        facts.append(f"the allocator flushed its cache and retried {int(retries.sum())} times")
        # Retries are no spans, so their price is what the steps with one take beyond those without.
        step_ms, troubled = step_times_ms(case.run, case.rows)[1:], retries.any(axis=1)
        if gain is None and (~troubled).sum() >= 3:
            gain = estimate = float(np.clip(1 - mean(step_ms[~troubled]) / mean(step_ms), 0, 1))
    columns = np.flatnonzero(chosen)
    if filled[columns].max() > 0:
        facts.append(f"tensors fill {filled[columns].max():.0%} of the device at their peak")
    stages = sorted(set(case.stage_of[columns].tolist()))
    evidence = f"On stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}, {' and '.join(facts)}."
    if retrying.any() or filled.max() >= _FULL:
        advice = (
            "Free memory there: recompute more, lower --micro-batch-size or give the stage fewer layers. "
            "If much is reserved but not allocated, set expandable_segments:True in the allocator's settings."
        )
    else:
        advice = "The job is not short of memory, so set MINDSPEED_PERF_CLEAN=off, or auto on a large device."
    figures = {
        "alloc_retries": int(retries.sum()),
        "filled_fraction": round(float(filled.max()), 4),
        "stages": stages,
    }
    ranks, stage = case.ranks(columns), case.stage(columns)
    return [Finding("memory_pressure", ranks, stage, gain, evidence, advice, figures, rough_gain=estimate)]
