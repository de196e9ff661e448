"""A summary in sentences and cells, for the terminal and the page alike. All of it is plain text."""

from __future__ import annotations

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.restarts import JobHistory
from mindspeed_perf.analysis.summary import AnalysedSteps, Summary
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import duration, gibibytes, milliseconds, number, percent

PHASE_TITLES = {
    "compute": "Compute",
    "data": "Data wait",
    "communication": "Communication",
    "optimizer": "Optimizer",
}
STAGE_COLUMNS = ("Stage", "Compute", "Data wait", "Optimizer", "Transfers and waiting", "Idle", "Peak memory")
STAGE_CAPTION = "Means per step."


def job_shape(summary: Summary) -> list[str]:
    """A part that does not apply is empty."""
    layout = summary.layout
    return [
        counted(summary.ranks, "rank") + (f" on {summary.device}" if summary.device else ""),
        ", ".join(f"{axis.upper()} {size}" for axis, size in layout.parallel_sizes.items() if size > 1),
        counted(layout.chunks, "chunk") if layout.chunks > 1 else "",
        counted(summary.microbatches, "microbatch") if summary.microbatches else "",
    ]


def headline(summary: Summary) -> str:
    state = "" if summary.health.state == "unknown" else summary.health.state
    return " | ".join(filter(None, [*job_shape(summary), counted(summary.steps, "step"), state]))


def figures(summary: Summary, diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Labels with their texts. What does not apply to this run is left out."""
    median, p95 = milliseconds(summary.median_step_ms), milliseconds(summary.p95_step_ms)
    rows = [
        ("Step time", f"{median} median, {p95} p95"),
        ("Throughput", _throughput(summary)),
        ("Bubble", _bubble(summary)),
        ("Restarts", _restarts(summary.job)),
        ("Stalls", _stalls(summary.job)),
        ("Outside steps", _outside_steps(summary.job)),
        ("Timing overhead", _overhead(summary.overhead_fraction)),
        ("Slowdown", _slowdown(summary, diagnosis)),
        ("Analysed", _window(summary.analysed_steps)),
    ]
    return [(label, text) for label, text in rows if text]


def _throughput(summary: Summary) -> str:
    rates = []
    if summary.samples_per_second is not None:
        rates.append(f"{number(summary.samples_per_second, 1)} samples/s")
    if summary.tokens_per_second is not None:
        rates.append(f"{number(summary.tokens_per_second, 0)} tokens/s, padding included")
    return "; ".join(rates)


def _bubble(summary: Summary) -> str:
    if summary.layout.stages == 1:
        return ""
    measured = f"{percent(summary.measured_bubble_fraction)} measured"
    if summary.theoretical_bubble_fraction is None:
        return f"{measured}, no formula for {summary.layout.schedule}"
    return f"{measured}, {percent(summary.theoretical_bubble_fraction)} in theory"


def _restarts(job: JobHistory) -> str:
    if job.launches == 1:
        return ""
    return f"{job.launches - 1}: {duration(job.downtime_s)} down, {counted(job.redone_steps, 'step')} redone"


def _stalls(job: JobHistory) -> str:
    if not job.stalls:
        return ""
    longest = max(job.stalls, key=lambda stall: stall.length_s)
    where = "the set-up" if longest.step is None else f"step {longest.step}"
    return f"{len(job.stalls)} recovered; the longest took {duration(longest.length_s)}, in {where}"


def _outside_steps(job: JobHistory) -> str:
    parts = []
    if job.checkpoints:
        parts.append(f"{duration(job.checkpoint_s)} in {counted(job.checkpoints, 'checkpoint')}")
    if job.evaluation_s:
        parts.append(f"{duration(job.evaluation_s)} in evaluation")
    return ", ".join(parts)


def _overhead(fraction: float | None) -> str:
    return "" if fraction is None else f"about {percent(fraction, 2)} of a step"


def _slowdown(summary: Summary, diagnosis: Diagnosis) -> str:
    if diagnosis.replay_error is None:
        return ""
    text = f"{diagnosis.replayed_steps:,} of {counted(summary.analysed_steps.count, 'step')} replayed"
    text += f" with {percent(diagnosis.replay_error)} error"
    if not diagnosis.estimates_reliable:
        text += ", so estimated gains are unreliable"
    if diagnosis.slowdown is None:
        return text
    # The replay takes the wait for a slow member of a group for compute.
    scope = ", not counting waits inside TP, CP or EP groups" if summary.layout.has_compute_groups else ""
    return f"{diagnosis.slowdown:.2f} times the ideal step time{scope}; {text}"


def _window(analysed: AnalysedSteps) -> str:
    text = f"steps {analysed.first} to {analysed.last}"
    if analysed.warm_up_left_out:
        text += f"; {counted(analysed.warm_up_left_out, 'warm-up step')} left out"
    return text


def stage_rows(summary: Summary, diagnosis: Diagnosis) -> list[list[str]]:
    """The cells under STAGE_COLUMNS. Waits inside compute and the optimizer are moved out of them."""
    rows = []
    for stage in summary.stages:
        phase_ms, in_optimizer_ms = stage.phase_ms, stage.optimizer_wait_ms or 0.0
        in_compute_ms = (phase_ms["compute"] or 0.0) * _exposed_share(diagnosis, stage.stage)
        times = [
            _moved(phase_ms["compute"], -in_compute_ms),
            milliseconds(phase_ms["data"]),
            _moved(phase_ms["optimizer"], -in_optimizer_ms),
            _moved(phase_ms["communication"], in_compute_ms + in_optimizer_ms),
        ]
        memory = gibibytes(stage.peak_memory_bytes)
        if stage.total_memory_bytes:
            memory += f" of {stage.total_memory_bytes / 2**30:.0f}"
        rows.append([str(stage.stage), *times, percent(stage.idle_fraction), memory])
    return rows


def _exposed_share(diagnosis: Diagnosis, stage: int) -> float:
    of_stage = diagnosis.breakdown and diagnosis.breakdown.stages.get(stage)
    return of_stage.exposed_share if of_stage else 0.0


def _moved(ms: float | None, change_ms: float) -> str:
    return milliseconds(None if ms is None else ms + change_ms)
