"""Is the top recommendation of `mindspeed-perf plan` faster in real time, and by what was predicted?

Two processes train in CPU mode, on two cores. Their time is computation: nothing sleeps. The original
job runs before and after each run of the recommendation, and the gap between its own runs is the noise.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Mapping, Sequence

import jobs

from mindspeed_perf.demo import command

STAGES = 2
MODEL = {
    "--num-layers": 6,
    "--hidden-size": 256,
    "--micro-batch-size": 4,
    "--global-batch-size": 16,
    "--eval-iters": 0,
}
HABITS = {
    "recompute": {
        "--recompute-granularity": "full",
        "--recompute-method": "uniform",
        "--recompute-num-layers": 1,
    },
    "split": {"--decoder-last-pipeline-num-layers": 5},
}


def words(values: Mapping[str, object]) -> list[str]:
    return [str(word) for pair in values.items() for word in pair]


def step_ms(folder: Path, flags: Sequence[str]) -> float:
    median_ms = float(jobs.train(folder, flags, STAGES)["step_ms"]["median"])
    print(f"{folder.name}: {median_ms:.1f} ms a step", flush=True)
    return median_ms


def recommendation(folder: Path) -> dict[str, Any]:
    asking = [sys.executable, "-m", "mindspeed_perf", "plan", "--json", str(folder)]
    plan = json.loads(subprocess.run(asking, stdout=subprocess.PIPE, check=True).stdout)
    if not plan["candidates"]:
        raise SystemExit(f"The plan recommends nothing: {plan['notes']}")
    return dict(plan["candidates"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2, help="runs of the recommendation")
    parser.add_argument(
        "--job",
        choices=HABITS,
        default="recompute",
        help="needless full recomputation, or a last stage with too many layers",
    )
    options = parser.parse_args()
    common, habit = [*command.megatron_flags(options.steps, STAGES), *words(MODEL)], HABITS[options.job]
    original = [*common, *words(habit)]
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "original-0")
        before_ms, after_ms = [step_ms(first, original)], []
        best = recommendation(first)
        print(
            f"Adding: {shlex.join(best['flags'])}\nRemoving: {shlex.join(best['remove_flags'])}", flush=True
        )
        kept = {flag: value for flag, value in habit.items() if flag not in best["remove_flags"]}
        for number in range(1, options.rounds + 1):
            after_ms.append(
                step_ms(Path(scratch, f"planned-{number}"), [*common, *words(kept), *best["flags"]])
            )
            before_ms.append(step_ms(Path(scratch, f"original-{number}"), original))
    measured = 1 - statistics.median(after_ms) / statistics.median(before_ms)
    low, high = best["gain_fraction_range"]
    print(f"CPU mode. Predicted gain: {best['gain_fraction']:.1%} ({low:.1%} to {high:.1%})")
    print(f"Measured gain: {measured:.1%} (target: faster, by about the prediction)")
    noise = 1 - min(before_ms) / max(before_ms)
    print(f"Noise: the original's {len(before_ms)} runs differ by up to {noise:.1%}")


if __name__ == "__main__":
    main()
