"""What a simulated rank records of its memory."""

import numpy as np

from tests.support.synthetic.faults import MemoryLeak

GIB = 2**30
TOTAL_BYTES = 80 * GIB
_USUAL_RSS_BYTES = 8 * GIB
_RSS_NOISE, _RSS_STREAM = 0.002, 101


def memory_figures(job, stage, rank, retries):
    """For each step's line. An early stage holds the activations of more microbatches."""
    share = job.layer_split[stage.index] * job.stages / job.layer_count if job.layer_split else 1
    in_flight = np.minimum(job.stages - stage.index, job.microbatches_by_step) / job.stages
    leaked = _leaked_bytes(job, rank, "device")
    peak = (20 + 24 * in_flight) * GIB * share + leaked
    reserved = 1.05 * peak
    peak = np.where(stage.costs.short_of_memory, 0.96 * TOTAL_BYTES, peak)
    reserved = np.where(stage.costs.short_of_memory, 0.99 * TOTAL_BYTES, reserved)
    columns = {
        "allocated_bytes": 20 * GIB * share + leaked,
        "reserved_bytes": reserved,
        "peak_allocated_bytes": np.maximum.accumulate(peak),
        "peak_reserved_bytes": np.maximum.accumulate(reserved),
        "alloc_retries": retries,
    }
    most = TOTAL_BYTES if leaked.any() else np.inf
    rows = np.minimum(list(columns.values()), most).astype(np.int64).T.tolist()
    figures = [{"memory": dict(zip(columns, row))} for row in rows]
    if job.format > 1 and job.planted(MemoryLeak):
        _add_step_peaks(figures)
    if job.format > 1 and (
        job.host_rss_bytes or any(leak.memory == "host" for leak in job.planted(MemoryLeak))
    ):
        draws = np.random.default_rng([job.seed, _RSS_STREAM, rank]).standard_normal(job.steps)
        rss = (job.host_rss_bytes or _USUAL_RSS_BYTES) * (1 + _RSS_NOISE * draws)
        for line, count in zip(figures, rss + _leaked_bytes(job, rank, "host")):
            line["host_rss_bytes"] = int(count)
    return figures


def _add_step_peaks(figures):
    """A step's own peak is known only if it raised the process's peak, or ended at it."""
    for kind in ("allocated", "reserved"):
        before = 0
        for line in figures:
            memory = line["memory"]
            peak = memory[f"peak_{kind}_bytes"]
            memory[f"step_peak_{kind}_bytes"] = (
                peak if peak > before or peak == memory[f"{kind}_bytes"] else None
            )
            before = peak


def _leaked_bytes(job, rank, memory):
    leaked = np.zeros(job.steps)
    for leak in job.planted(MemoryLeak):
        if leak.memory == memory and (leak.ranks is None or rank in leak.ranks):
            leaked += leak.bytes_per_step * leak.strength(job).cumsum()
    return leaked
