"""A diagnosis for the terminal, the page and JSON. Each cause's own sentences are in `causes/`."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.analysis.causes.advisor import PlanningFailed
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding, hosts_of
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.simulation.engine import NoReplay, Obstacle
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.causes import describe
from mindspeed_perf.report.causes.description import Description
from mindspeed_perf.report.coincidences import occasions_text
from mindspeed_perf.report.notes import note_text

_OBSTACLES = {
    Obstacle.UNKNOWN_SCHEDULE: "the replay does not know the schedule {}",
    Obstacle.UNKNOWN_OPERATION: "the replay does not know the operation {}",
    Obstacle.FUSED: "the forwards and backwards are fused",
    Obstacle.NO_SPANS: "no span detail is left for these steps",
    Obstacle.RANKS_WITHOUT_SPANS: "the span files of some ranks are missing",
    Obstacle.NO_DEVICE_TIMES: "no step has device times for all its forwards, backwards and transfers",
    Obstacle.NO_FORWARDS: "the trace has no forward-compute operations",
    Obstacle.CYCLE: "the operations wait for each other in a circle",
}


class FindingText(NamedTuple):
    title: str
    gain: str
    evidence: str
    advice: str
    has_ended: bool


def finding_texts(diagnosis: Diagnosis) -> list[FindingText]:
    texts = []
    for finding in diagnosis.findings:
        gain = "fix this first" if finding.is_urgent else "no estimated gain"
        if finding.gain_fraction is not None:
            gain = f"about {finding.gain_fraction:.0%} to gain"
            # A gain without a fix comes from a formula or from the step times, not from the replay.
            if finding.fix is not None and not diagnosis.estimates_reliable:
                gain += " (unreliable)"
        if not finding.continues:
            cost = "" if finding.gain_fraction is None else f", cost about {finding.gain_fraction:.0%} then"
            gain = f"ended at step {finding.episode.last_step}{cost}"
        words = _words(finding)
        advice = words.advice_to_copy
        texts.append(FindingText(words.title, gain, words.evidence, advice, not finding.continues))
    return texts


def _words(finding: Finding[Evidence]) -> Description:
    """With the sentences that all causes share."""
    words = describe(finding.evidence, finding)
    sentences = [words.evidence]
    if len(finding.episode.rows) and finding.evidence.is_fault:
        sentences += _when(finding.episode)
    if finding.has_changed:
        sentences.append(f"In the latest steps it costs {finding.latest_gain:.0%}.")
    if finding.gain_after_first is not None:
        sentences.append(
            f"Once the first finding is fixed, this one is worth {finding.gain_after_first:.0%}."
        )
    advice = words.advice if finding.continues else f"If it comes back: {words.advice}"
    if finding.remedy.is_alternative:
        advice += (
            " These flags cannot be combined with those of an earlier finding. Take one set, or let "
            "`mindspeed-perf plan` find the best combination."
        )
    return words._replace(evidence=" ".join(sentences), advice=advice)


def _when(episode: Episode) -> list[str]:
    steps = f"from step {episode.first_step}" + ("" if episode.continues else f" to {episode.last_step}")
    if episode.first_step == episode.last_step:
        steps = f"in step {episode.first_step}"
    if episode.continues:
        happens, lasting = "happens", f"It began in step {episode.first_step}."
    else:
        happens, lasting = "happened", f"It {'happened' if steps.startswith('in') else 'lasted'} {steps}."
    sentence = {
        Pattern.THROUGHOUT: "It shows in all analysed steps." if episode.continues else lasting,
        Pattern.SHIFT: lasting,
        Pattern.DRIFT: f"It {'has grown' if episode.continues else 'grew'} gradually {steps}.",
        Pattern.BURSTS: f"It {happens} in {episode.step_share:.0%} of the steps {steps}.",
        Pattern.PERIODIC: f"It {happens} every {episode.period} steps {steps}.",
    }[episode.pattern]
    if not episode.coincides_with:
        return [sentence]
    return [sentence, f"That coincides with {occasions_text(episode.coincides_with)}."]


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
    words, episode = _words(finding), finding.episode
    return {
        "cause": finding.cause,
        "ranks": finding.ranks,
        "hosts": list(hosts_of(finding.places)),
        "stage": finding.stage,
        "first_step": episode.first_step,
        "last_step": episode.last_step,
        "pattern": episode.pattern.value,
        "period_steps": episode.period,
        "coincides_with": [occasion.value for occasion in episode.coincides_with],
        "gain_fraction": float_or_none(finding.gain_fraction, 4),
        "gain_after_first_fraction": float_or_none(finding.gain_after_first, 4),
        "evidence": words.evidence,
        "figures": words.figures,
        "advice": words.advice,
        "flags": list(finding.remedy.flags.add) or None,
        "remove_flags": list(finding.remedy.flags.remove) or None,
    }


@note_text.register(NoReplay)
def _no_replay(note: NoReplay) -> str:
    return f"Gains are not estimated, because {_OBSTACLES[note.obstacle].format(note.name)}."


@note_text.register(PlanningFailed)
def _planning_failed(note: PlanningFailed) -> str:
    return f"Some advice lacks its flags, because the planner failed on this run: {note.error}"
