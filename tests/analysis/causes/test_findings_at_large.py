"""A short run of benchmarks/verdict_accuracy.py, which states the rules."""

import math
import shutil

import pytest

from tests.support.accuracy.scoring import MEASURES, judge, tally

pytestmark = pytest.mark.slow

SEEDS = range(33)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("seeded") / "run", []
    for seed in SEEDS:
        results.append(judge(seed, folder))
        shutil.rmtree(folder)
    return results


@pytest.mark.parametrize("name", [name for name, measure in MEASURES.items() if measure.target])
def test_the_report_meets_its_target(results, name):
    right, scored = tally(results)[name]
    misses = [
        f"Seed {result.seed}: {result.description}"
        for result in results
        if any(mark.measure == name and not mark.right for mark in result.marks)
    ]
    assert scored >= 5
    assert right >= math.floor(MEASURES[name].target * scored), "\n\n".join(misses)
