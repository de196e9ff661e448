"""The sentence that leads the terminal and the page."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.gaps import FEWEST_STEPS_FOR_A_VERDICT, CannotTell
from mindspeed_perf.analysis.health import Health
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.analysis.verdict import State, judge
from mindspeed_perf.report.findings import finding_texts
from mindspeed_perf.report.plural import counted, plural
from mindspeed_perf.report.wording import ranks_text

_NOTABLE_LOSS, _MOSTLY = 0.05, 0.5
_LARGE_PARTS = {
    Part.UNEXPLAINED: "is unexplained",
    Part.STRAGGLER_WAIT: "goes to waiting for stragglers",
    Part.HOST_WORK: "goes to host work",
    Part.DATA_WAIT: "goes to waiting for data",
    Part.COMMUNICATION_PP: "goes to pipeline transfers",
    Part.COMMUNICATION_DP: "goes to the gradient sync",
}
_WHY_CANNOT_TELL = {
    CannotTell.NO_STEPS: "no step has finished yet",
    CannotTell.FEW_STEPS: f"it takes {FEWEST_STEPS_FOR_A_VERDICT} steps after the warm-up "
    "to tell a fault from noise",
    CannotTell.CUDA_GRAPH: "the steps run as one CUDA graph, so compute times are not measured",
    CannotTell.NO_DEVICE_TIMES: "compute times are missing for most steps of at least one rank, "
    "as happens when all device events are in use",
    CannotTell.NO_TIMERS: "the training loop calls no forward or backward timer, "
    "so compute times are not measured",
    CannotTell.MISSING_RANKS: "some ranks left no records",
    CannotTell.SILENT_RANKS: "some ranks have no records of the latest steps",
    CannotTell.RESTARTING: "it has restarted, and no step has finished since",
    CannotTell.NOT_RECORDING: "it has stopped recording, as on a full disk, or its heartbeats are damaged",
    CannotTell.TOO_RECENT: "its last steps were much slower, and it is too early to say whether that lasts",
    CannotTell.INSIDE_GROUPS: "the waits inside its TP, CP or EP groups are not measured, "
    "so a slow rank or a busy expert there would not show",
    CannotTell.LONG_TRANSFERS: "TP, CP or EP transfers take over a quarter of its compute, "
    "and it has no second group to compare them with",
    CannotTell.LONG_WAITS: "the ranks of a TP, CP or EP group wait long for each other, "
    "and the detail steps single out no cause",
    CannotTell.UNEXPLAINED_SLOWDOWN: "some ranks compute more slowly, and no detail step shows why",
}


class VerdictText(NamedTuple):
    state: State
    sentence: str


def verdict_text(summary: Summary, diagnosis: Diagnosis) -> VerdictText:
    verdict = judge(summary, diagnosis)
    if verdict.state is State.DOWN:
        sentence = _down(summary.health)
    elif verdict.state is State.DEGRADED:
        sentence = _degraded(diagnosis)
    elif verdict.part is not None:
        share = f"{verdict.share:.0%} of its training time {_LARGE_PARTS[verdict.part]}"
        sentence = f"Cannot tell whether this run has a fault: {share}, and no known cause accounts for that."
    elif verdict.reason is not None:
        sentence = f"Cannot tell whether this run has a fault: {_WHY_CANNOT_TELL[verdict.reason]}."
    else:
        sentence = _healthy(summary, diagnosis)
    return VerdictText(verdict.state, sentence)


def _healthy(summary: Summary, diagnosis: Diagnosis) -> str:
    """With what costs much and is no fault of the latest steps."""
    sentence = "No fault stands out from this run's noise"
    if diagnosis.faults:
        ended = counted(len(diagnosis.faults), "earlier fault")
        sentence = f"No fault stands out in the latest steps; {ended} ended"
    for change in summary.configuration_changes[-1:]:
        rate = change.samples_per_second
        if rate.exceeds_noise and (rate.change_fraction or 0.0) <= -_NOTABLE_LOSS:
            fell = -(rate.change_fraction or 0.0)
            return f"{sentence}, but throughput fell {fell:.0%} with the new settings in step {change.step}."
    restarts_s = summary.job_time.outside_steps_s.get(Part.RESTARTS) or 0.0
    if restarts_s > _MOSTLY * summary.job_time.total_s:
        return f"{sentence}, but restarts took {restarts_s / summary.job_time.total_s:.0%} of the job's time."
    return f"{sentence}."


def _down(health: Health) -> str:
    step = health.groups[0].position.step
    what = "ran out of memory" if health.groups[0].position.error == "OutOfMemoryError" else health.state
    sentence = f"The job {what} in " + ("its set-up" if step is None else f"step {step}")
    if health.suspects is None:
        return f"{sentence}."
    ranks = health.suspects.ranks
    verb = "is" if len(ranks) == 1 else "are"
    return f"{sentence}; the {plural('suspect', len(ranks))} {verb} {ranks_text(ranks)}."


def _degraded(diagnosis: Diagnosis) -> str:
    first, text = diagnosis.findings[0], finding_texts(diagnosis)[0]
    sentence = text.title
    if first.episode.pattern is not Pattern.THROUGHOUT:
        sentence += f", since step {first.episode.first_step}"
    if first.gain_fraction is not None:
        gain, when = (first.latest_gain, "now ") if first.has_changed else (first.gain_fraction, "")
        sentence += f", {when}costs about {gain:.0%} of the time"
    if others := len(diagnosis.continuing_faults) - 1:
        sentence += f"; {counted(others, 'more fault')} below"
    return f"{sentence}."
