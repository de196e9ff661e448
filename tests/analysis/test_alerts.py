"""Which snapshots give an alert. Time is given to the tracker, so none passes."""

from dataclasses import replace

import pytest

from mindspeed_perf.analysis.alerts import AlertTracker, Waits
from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.verdict import State, Verdict
from mindspeed_perf.report.alerts import alert_json
from tests.support.heartbeats import CHECKPOINT, EVALUATE
from tests.support.synthetic_job import DataWait, SlowRank
from tests.support.watched import RUNNING, look, look_at

SLOW, OTHER_SLOW, STARVED = SlowRank(1, 1.5), SlowRank(2, 1.5), DataWait(wait_ms=40)
SECOND_LAUNCH = "20250616-150640.000-0000"


def unsure(reason, **changes):
    return replace(look(**changes), verdict=Verdict(State.INCONCLUSIVE, reason))


LOOKS = {
    "healthy": look,
    "slow": lambda: look(fault=SLOW),
    "other_slow": lambda: look(fault=OTHER_SLOW),
    "slow_and_starved": lambda: look(fault=(SLOW, STARVED)),
    "hung": lambda: look(stalled=1),
    "other_hung": lambda: look(stalled=2),
    "hung_a_step_later": lambda: look(stalled=1, steps=31),
    "hung_saving": lambda: look_at(stalled=1, inside=[CHECKPOINT]),
    "hung_evaluating": lambda: look_at(stalled=1, inside=[EVALUATE]),
    "hung_starting": lambda: replace(look(stalled=1), phase=Phase.STARTUP),
    "failed": lambda: look(state="failed"),
    "failed_saving": lambda: look_at(RUNNING.but(state="failed"), inside=[CHECKPOINT]),
    "failed_again": lambda: look(state="failed", launch=SECOND_LAUNCH),
    "starting": lambda: replace(look(launch=SECOND_LAUNCH), phase=Phase.STARTUP),
    "few_steps": lambda: unsure(CannotTell.FEW_STEPS, launch=SECOND_LAUNCH),
    "unsure": lambda: unsure(CannotTell.MISSING_RANKS),
    "unsure_a_step_later": lambda: unsure(CannotTell.CUDA_GRAPH, steps=31),
    "finished": lambda: look(state="finished"),
    "finished_slow": lambda: look(state="finished", fault=SLOW),
    "waiting": lambda: Snapshot(Verdict(State.INCONCLUSIVE), Phase.WAITING, problem="no such folder"),
    "unreadable": lambda: Snapshot(Verdict(State.INCONCLUSIVE), Phase.UNREADABLE, problem="no such folder"),
}


def alerts_of(story, waits=(10, 100), single_look=False):
    """`story` is pairs of a look's name and how many seconds it lasts. There is a look every second."""
    tracker, words, now_s, alerts = AlertTracker(Waits(*waits), single_look), story.split(), 0, []
    for name, seconds in zip(words[::2], words[1::2]):
        snapshot = LOOKS[name]()
        for _ in range(int(seconds)):
            if alert := tracker.update(snapshot, now_s):
                alerts.append((now_s, alert_json(alert, "run")))
            now_s += 1
    return alerts


def told(story, **options):
    alerts = alerts_of(story, **options)
    return ", ".join(f"{at_s} {alert['event']} {alert['verdict']}" for at_s, alert in alerts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "story",
    [
        "waiting 500 starting 500 few_steps 500 healthy 500 finished 500",
        "healthy 20 hung 10 healthy 1 hung 10 healthy 20",
        "healthy 20" + " slow 8 healthy 2" * 10,
        "healthy 20 unsure 500 healthy 20",
        "healthy 20 unreadable 90 healthy 20",
        "healthy 20 hung_saving 99 healthy 20 hung_evaluating 99 healthy 20 hung_starting 99 healthy 20",
        "healthy 20 hung_saving 50 hung 2 healthy 20",
        "healthy 20" + " hung 8 hung_a_step_later 8" * 5,
        "healthy 20 failed 5 starting 500 healthy 20",
        "failed 90 starting 500 healthy 20",
        "healthy 20 slow 5 finished_slow 500",
        "finished_slow 500",
    ],
)
def test_what_is_no_alert(story):
    assert told(story) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("healthy 20 slow 100 healthy 100", "30 worsened degraded, 130 recovered healthy"),
        ("slow 20 hung 100 healthy 20", "10 worsened degraded, 30 worsened down, 130 recovered healthy"),
        ("hung 20 slow 100", "10 worsened down, 30 recovered degraded"),
        ("slow 20 hung 5 slow 100", "10 worsened degraded"),
        ("slow 20 unsure 500 unreadable 50 slow 100", "10 worsened degraded"),
        ("slow 20 unsure 500 healthy 20", "10 worsened degraded, 530 recovered healthy"),
        ("slow 6 unsure 100 slow 100", "111 worsened degraded"),
        ("slow 20" + " healthy 8 slow 8" * 10, "10 worsened degraded"),
        ("slow 6 other_slow 100", "10 worsened degraded"),
        ("slow 20 other_slow 5 slow 20 other_slow 100", "10 worsened degraded, 55 new_suspect degraded"),
        ("slow 20 slow_and_starved 100 slow 100", "10 worsened degraded, 30 new_cause degraded"),
        ("slow_and_starved 20 slow 90 slow_and_starved 20", "10 worsened degraded"),
        ("slow_and_starved 20 slow 110 slow_and_starved 20", "10 worsened degraded, 140 new_cause degraded"),
        ("hung 20 other_hung 100 hung 100 failed 100", "10 worsened down, 30 new_suspect down"),
        ("hung 20 healthy 5 hung 100", "10 worsened down"),
        ("hung 20 healthy 20 hung 20", "10 worsened down, 30 recovered healthy, 50 worsened down"),
        ("hung_saving 200", "100 worsened down"),
        ("healthy 20 failed_saving 20", "30 worsened down"),
        ("failed 200", "100 worsened down"),
        ("hung 20 starting 500 few_steps 100 healthy 20", "10 worsened down, 630 recovered healthy"),
        ("hung 20 starting 80 failed_again 100", "10 worsened down, 110 worsened down"),
        ("hung 20 starting 80 failed_again 2 healthy 20", "10 worsened down, 112 recovered healthy"),
        ("healthy 20 failed 7 starting 73 failed_again 7", "104 worsened down"),
        ("hung 20 unsure 500", "10 worsened down"),
        ("hung 20 unsure_a_step_later 100", "10 worsened down, 30 recovered inconclusive"),
        ("hung 20 finished 100", "10 worsened down, 30 recovered healthy"),
        ("healthy 20 unreadable 200 healthy 20", "120 unreadable inconclusive, 230 readable healthy"),
        ("hung 20 unreadable 50 hung 100", "10 worsened down"),
    ],
)
def test_what_is_an_alert(story, expected):
    assert told(story) == expected


def test_without_a_wait_each_change_is_told_at_once():
    assert told("healthy 1 slow 2 hung_saving 2 healthy 2", waits=(0, 0)) == (
        "1 worsened degraded, 3 worsened down, 5 recovered healthy"
    )


@pytest.mark.parametrize(
    ("name", "waits", "expected"),
    [
        ("healthy", (0, 600), ""),
        ("unreadable", (0, 600), ""),
        ("slow", (0, 600), "0 worsened degraded"),
        ("slow", (3, 30), "0 worsened degraded"),
        ("slow", (60, 600), ""),
        ("failed", (0, 600), "0 worsened down"),
        ("hung", (120, 1200), "0 worsened down"),
        ("hung", (140, 1400), ""),
        ("hung_saving", (0, 600), ""),
    ],
)
def test_a_single_look_takes_the_time_from_the_records(name, waits, expected):
    assert told(f"{name} 1", waits=waits, single_look=True) == expected


def test_an_alert_says_who_and_where():
    slow, hung, blind = (alert for _, alert in alerts_of("slow 20 hung_saving 200 unreadable 200"))
    assert (slow["previous_verdict"], slow["phase"], slow["state"]) == (None, "training", "running")
    assert [(finding["cause"], finding["ranks"]) for finding in slow["findings"]] == [("slow_rank", [1])]
    assert (slow["suspect_ranks"], slow["step"], slow["launch"]) == ([1], 30, RUNNING.launch)
    assert (hung["previous_verdict"], hung["phase"], hung["state"]) == ("degraded", "checkpoint", "stalled")
    assert (hung["suspect_ranks"], hung["suspect_hosts"]) == ([1], ["node-000"])
    assert (blind["phase"], blind["verdict_sentence"]) == (
        "unreadable",
        "Cannot read the run: no such folder.",
    )
