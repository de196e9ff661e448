"""A snapshot in words, for the screen and the log alike. All of it is plain text."""

from __future__ import annotations

import time

from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.analysis.verdict import State
from mindspeed_perf.report.findings import FindingText, finding_texts
from mindspeed_perf.report.health import trouble
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.summary import job_shape
from mindspeed_perf.report.verdict import verdict_text
from mindspeed_perf.report.wording import MISSING, duration, gibibytes, number, percent, printable

_PHASE_NAMES = {
    Phase.WAITING: "waiting",
    Phase.STARTUP: "start-up",
    Phase.TRAINING: "training",
    Phase.CHECKPOINT: "checkpoint",
    Phase.EVALUATION: "evaluation",
    Phase.ENDED: "finished",
    Phase.UNREADABLE: "unreadable",
}
_DAY_S = 24 * 3600


def one_line(text: str) -> str:
    """A line break in a name must not begin a line of its own."""
    return printable(text).replace("\n", "\\n")


def now_text() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")


def verdict_sentence(snapshot: Snapshot) -> str:
    if snapshot.summary is not None and snapshot.diagnosis is not None:
        return verdict_text(snapshot.summary, snapshot.diagnosis).sentence
    lead = "Waiting for the run to start" if snapshot.phase is Phase.WAITING else "Cannot read the run"
    return f"{lead}: {snapshot.problem.rstrip('.')}." if snapshot.problem else f"{lead}."


def job_text(summary: Summary) -> str:
    restarts = summary.job.launches - 1
    parts = [*job_shape(summary), counted(restarts, "restart") if restarts else "", summary.title]
    return " | ".join(filter(None, parts))


def current_findings(snapshot: Snapshot) -> list[FindingText]:
    texts = finding_texts(snapshot.diagnosis) if snapshot.diagnosis is not None else []
    # Advice may put a command on a line of its own, and `one_line` would glue a \n to that.
    return [text._replace(advice=text.advice.replace("\n", " ")) for text in texts if not text.has_ended]


def trouble_lines(snapshot: Snapshot) -> list[str]:
    """The suspects of a job that is down, and where its ranks are. `report` adds their stacks."""
    if snapshot.summary is None or snapshot.verdict.state is not State.DOWN:
        return []
    return trouble(snapshot.summary.health, with_stacks=False)


def phase_text(snapshot: Snapshot) -> str:
    name = _PHASE_NAMES[snapshot.phase]
    if snapshot.summary is not None and snapshot.verdict.state is State.DOWN:
        return f"{snapshot.summary.health.state} in {name}"
    return name


def step_text(snapshot: Snapshot) -> str:
    if snapshot.last_step is None:
        return MISSING
    planned = f" of {snapshot.planned_steps}" if snapshot.planned_steps else ""
    return f"{snapshot.last_step.number}{planned}"


def loss_text(loss: float | None) -> str:
    return MISSING if loss is None else f"{loss:#.5g}"


def throughput_text(snapshot: Snapshot) -> str:
    rates = [(snapshot.samples_per_second, 1, "samples/s"), (snapshot.tokens_per_second, 0, "tokens/s")]
    known = [f"{number(rate, digits)} {unit}" for rate, digits, unit in rates if rate is not None]
    if known and snapshot.verdict.state is State.DOWN:
        known.append("before it went down")
    return ", ".join(known) or MISSING


def long_duration(seconds: float | None) -> str:
    return f"{seconds / _DAY_S:,.1f} days" if seconds and seconds >= 2 * _DAY_S else duration(seconds)


def headroom_text(snapshot: Snapshot) -> str:
    memory = snapshot.memory
    if memory is None:
        return MISSING
    if memory.free_bytes is None:
        return f"unknown; rank {memory.place.rank} peaks at {gibibytes(memory.peak_allocated_bytes)}"
    return f"{gibibytes(memory.free_bytes)} ({percent(memory.free_fraction, 0)}) on rank {memory.place.rank}"


def slowest_rank_texts(snapshot: Snapshot) -> list[str]:
    return [
        f"rank {pace.place.rank} ({pace.place.host}) {round(100 * pace.excess_fraction):+}%"
        for pace in snapshot.slowest_ranks
    ]
