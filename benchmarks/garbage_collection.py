"""What MINDSPEED_PERF_GC gains on a two-rank job that makes cyclic garbage beside a large heap."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import jobs

from mindspeed_perf.demo import command, faults


def mean_step_ms(setting: str, steps: int) -> float:
    """The mean, because a median would hide pauses that come every few steps."""
    flags = [*command.megatron_flags(steps, faults.FAULTS["gc_pause"].stages), *faults.flags("gc_pause")]
    with tempfile.TemporaryDirectory() as folder:
        environment = {"MINDSPEED_PERF_GC": setting}
        report = jobs.train(Path(folder), flags, faults.PROCESSES, environment, faults.PLANTS_SCRIPT)
    return float(1e3 * faults.GLOBAL_BATCH_SIZE / report["samples_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=66)
    parser.add_argument("--interval", type=int, default=10)
    options = parser.parse_args()
    off_ms = mean_step_ms("off", options.steps)
    print(f"MINDSPEED_PERF_GC=off: {off_ms:.1f} ms a step", flush=True)
    for setting in (str(options.interval), "auto"):
        step_ms = mean_step_ms(setting, options.steps)
        print(
            f"MINDSPEED_PERF_GC={setting}: {step_ms:.1f} ms a step, {step_ms / off_ms:.3f} of off", flush=True
        )


if __name__ == "__main__":
    main()
