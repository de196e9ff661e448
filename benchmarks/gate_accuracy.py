"""How often `compare --fail-above` passes, fails or cannot tell, on seeded pairs of simulated jobs.

    python benchmarks/gate_accuracy.py [--pairs 100] [--limit 5]

The two jobs of a pair differ in their noise, and B's times are all longer by one factor. The loss is what
that factor costs. Each launch also has a speed of its own, with a deviation of 0.5%. In a wandering job,
the speed drifts from step to step with a deviation of 5%.
A stalling job loses the time of about three steps in 4% of its steps, at random.
"""

from __future__ import annotations

import argparse
import copy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mindspeed_perf.analysis.comparison import compare
from mindspeed_perf.analysis.gate import Result, judge_gate
from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.sources.step_table import StepTable
from tests.support.synthetic_job import HostWork, Job, When, write_run

JOB = Job(stages=2, microbatches=2)
JOBS = {
    "Steady, 20 steps": JOB.but(steps=23),
    "Wandering, 20 steps": JOB.but(steps=23, wander=0.05),
    "Wandering, 200 steps": JOB.but(steps=203, wander=0.05),
    "Stalling, 40 steps": JOB.but(steps=43, fault=HostWork(500, when=When(share=0.04))),
}
LOSSES = (0.0, 0.03, 0.07, 0.1, 0.29)
LAUNCH_DEVIATION = 0.005


def slowed(run: StepTable, factor: float) -> StepTable:
    changed = copy.copy(run)
    changed.table = {
        name: values * factor if name.endswith("_ms") else values for name, values in run.table.items()
    }
    return changed


def judge_pair(job: Job, seed: int, limit_fraction: float) -> list[Result]:
    """For each of LOSSES."""
    speed_a, speed_b = np.random.default_rng(seed).normal(1, LAUNCH_DEVIATION, 2)
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "a"), Path(scratch, "b")
        for side, folder in enumerate(folders):
            write_run(folder, job.but(seed=2 * seed + side))
        a, b = (open_run([folder]) for folder in folders)
        comparisons = [
            compare(slowed(a, 1 / speed_a), a.rows(), slowed(b, 1 / speed_b / (1 - loss)), b.rows())
            for loss in LOSSES
        ]
    return [judge_gate(comparison, limit_fraction).result for comparison in comparisons]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--limit", type=float, default=5, metavar="PERCENT")
    options = parser.parse_args()
    print("Pairs that", " / ".join(result.value for result in Result), end="\n\n")
    print("| Job |", " | ".join(f"Loss of {loss:.0%}" for loss in LOSSES), "|")
    print("|---" * (1 + len(LOSSES)) + "|")
    for name, job in JOBS.items():
        by_pair = [judge_pair(job, seed, options.limit / 100) for seed in range(options.pairs)]
        counts = [Counter(results) for results in zip(*by_pair)]
        cells = [" / ".join(str(count[result]) for result in Result) for count in counts]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
