"""A diagnosis for the terminal, the page and JSON. Each cause's own sentences are in `causes.py`."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.simulation.engine import NoReplay, Obstacle
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.causes import describe
from mindspeed_perf.report.notes import note_text

_OBSTACLES = {
    Obstacle.UNKNOWN_SCHEDULE: "the replay does not know the schedule {}",
    Obstacle.UNKNOWN_OPERATION: "the replay does not know the operation {}",
    Obstacle.FUSED: "the forwards and backwards are fused",
    Obstacle.NO_SPANS: "no span detail is left for these steps",
    Obstacle.NO_DEVICE_TIMES: "no step has device times for all its forwards, backwards and transfers",
    Obstacle.NO_FORWARDS: "the trace has no forward-compute operations",
    Obstacle.CYCLE: "the operations wait for each other in a circle",
}


class FindingText(NamedTuple):
    title: str
    gain: str
    evidence: str
    advice: str


def finding_texts(diagnosis: Diagnosis) -> list[FindingText]:
    texts = []
    for finding in diagnosis.findings:
        gain = "no estimated gain"
        if finding.gain_fraction is not None:
            gain = f"about {finding.gain_fraction:.0%} to gain"
            # What is lost by design comes from a formula, not from the replay.
            if finding.evidence.is_fault and not diagnosis.estimates_reliable:
                gain += " (unreliable)"
        words = describe(finding.evidence, finding)
        texts.append(FindingText(words.title, gain, words.evidence, words.advice))
    return texts


def diagnosis_json(diagnosis: Diagnosis) -> Json:
    """The keys that a diagnosis adds to the report. Its notes join the report's own."""
    return {
        "slowdown": diagnosis.slowdown,
        "replay_error": diagnosis.replay_error,
        "replayed_steps": diagnosis.replayed_steps,
        "estimates_reliable": diagnosis.estimates_reliable,
        "findings": [_finding_json(finding) for finding in diagnosis.findings],
    }


def _finding_json(finding: Finding[Evidence]) -> Json:
    words = describe(finding.evidence, finding)
    return {
        "cause": finding.cause,
        "ranks": finding.ranks,
        "stage": finding.stage,
        "gain_fraction": float_or_none(finding.gain_fraction, 4),
        "evidence": words.evidence,
        "figures": words.figures,
        "advice": words.advice,
        "flags": list(finding.remedy.flags.add) or None,
        "remove_flags": list(finding.remedy.flags.remove) or None,
    }


@note_text.register(NoReplay)
def _no_replay(note: NoReplay) -> str:
    return f"Gains are not estimated, because {_OBSTACLES[note.obstacle].format(note.name)}."
