"""The process's memory over 100,000 recorded steps, with Megatron's timers over stubbed CUDA."""

from __future__ import annotations

import argparse
import importlib
import os
import tempfile
import time

import psutil
import stubbed

import mindspeed_perf

SPANS_PER_STEP = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MINDSPEED_PERF_DIR=folder, MINDSPEED_PERF_DISK_MB="16")
        importlib.import_module("mindspeed_perf.patch")
        timers = importlib.import_module("megatron.core.timers").Timers(0, "max")
        stubbed.install()
        resident_mib = []
        for number in range(1, steps + 1):
            with mindspeed_perf.record_step() as step:
                step.loss = 1.0
                for _ in range(SPANS_PER_STEP):
                    timers("forward-compute", log_level=2).start()
                    timers("forward-compute").stop()
                time.sleep(0.0005)  # Steps that took no time at all would outrun any disk.
            if number % (steps // 10) == 0:
                resident_mib.append(psutil.Process().memory_info().rss / 2**20)
        print(mindspeed_perf.status()["recording"]["counters"])
        mindspeed_perf.undo()
    print("Resident MiB after each tenth:", " ".join(f"{size:.1f}" for size in resident_mib))
    print(f"Last over first: {resident_mib[-1] / resident_mib[0]:.4f} (target: flat)")


if __name__ == "__main__":
    main()
