"""Trains with a heavy last stage, applies the flags that the report prints, and trains again."""

from __future__ import annotations

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import Any, Sequence

import jobs

from mindspeed_perf.demo import command, faults

CAUSE = "stage_imbalance"
TARGET_POINTS = 5


def train(steps: int, advised_flags: Sequence[str] = ()) -> dict[str, Any]:
    flags = [
        *command.megatron_flags(steps, faults.FAULTS[CAUSE].stages),
        *faults.flags(CAUSE),
        *advised_flags,
    ]
    with tempfile.TemporaryDirectory() as folder:
        return jobs.train(Path(folder), flags, faults.PROCESSES, script=faults.PLANTS_SCRIPT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    before = train(steps)
    finding = next((found for found in before["findings"] if found["cause"] == CAUSE), None)
    if finding is None or not finding["flags"] or finding["gain_fraction"] is None:
        raise SystemExit(f"The report has no flags with an estimated gain for {CAUSE}: {before['findings']}")
    print(f"Applying {shlex.join(finding['flags'])}", flush=True)
    before_ms, after_ms = (report["step_ms"]["median"] for report in (before, train(steps, finding["flags"])))
    predicted, measured = finding["gain_fraction"], 1 - after_ms / before_ms
    print(f"Median step: {before_ms:.1f} ms before, {after_ms:.1f} ms after (target: faster)")
    print(f"Gain: {predicted:.1%} predicted, {measured:.1%} measured")
    print(f"Difference: {100 * abs(predicted - measured):.1f} points (target: at most {TARGET_POINTS})")


if __name__ == "__main__":
    main()
