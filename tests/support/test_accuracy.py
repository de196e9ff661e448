"""The scoring of benchmarks/verdict_accuracy.py, on reports that are written by hand."""

import pytest

from tests.support.accuracy.faults import Planted
from tests.support.accuracy.jobs import Case
from tests.support.accuracy.scoring import marks_of
from tests.support.accuracy.truth import Truth
from tests.support.synthetic_job import HostWork, Job, SlowRank, When

# A step takes 60 ms, or 90 with the slow rank. The host's work adds 40 ms to steps 2 to 10.
FAULTS = [
    Planted(SlowRank(1, 1.5, when=When(21)), "starts", culprits=frozenset([1]), within=frozenset([1])),
    Planted(HostWork(40, when=When(2, 10)), "ends"),
]
JOB = Job(stages=1, dp=2, microbatches=1, steps=40, noise=0, grad_sync_ms=0, optimizer_ms=0)
SLOW = {"cause": "slow_rank", "ranks": [1], "first_step": 21, "last_step": None, "gain_fraction": 1 / 3}
ENDED = {"cause": "host_work", "ranks": [], "first_step": 2, "last_step": 10, "gain_fraction": 0.4}


def missed(faults, verdict, findings):
    case = Case(0, [JOB.but(fault=tuple(planted.fault for planted in faults))], faults)
    marks = marks_of(case, Truth(case), {"verdict": verdict, "findings": findings})
    return {mark.measure for mark in marks if not mark.right}


@pytest.mark.parametrize(
    ("verdict", "findings", "measures"),
    [
        ("degraded", [SLOW, ENDED], set()),
        ("degraded", [ENDED, SLOW], {"first"}),
        ("degraded", [SLOW, {**ENDED, "last_step": None}], {"ended"}),
        ("degraded", [{**SLOW, "gain_fraction": 0.29}, ENDED], {"gain"}),
        ("degraded", [{**SLOW, "first_step": 1}, ENDED], {"gain"}),
        ("degraded", [{**SLOW, "ranks": [0, 1]}, ENDED], {"first", "gain"}),
        ("degraded", [{**SLOW, "cause": "jitter"}, ENDED], {"first", "gain"}),
        ("healthy", [], {"first", "gain", "ended", "no_all_clear"}),
    ],
)
def test_each_error_in_a_report_misses_its_measure(verdict, findings, measures):
    assert missed(FAULTS, verdict, findings) == measures


def test_any_finding_but_the_bubble_accuses_a_healthy_job():
    assert missed([], "healthy", [{**SLOW, "cause": "bubble"}]) == set()
    assert missed([], "healthy", [ENDED]) == {"unaccused"}
    assert missed([], "inconclusive", []) == {"cleared"}
