"""What detail steps add to the package's host overhead, on two tensor-parallel ranks in CPU mode.

The figures are the recorder's own `overhead_ms`, in which a detail step's hooks are timed as they run.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import jobs
import run_files

from mindspeed_perf.demo import command

EVERY = 8
MOST_ADDED = 0.25


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--periods", type=int, default=5)
    options = parser.parse_args()
    model = (
        f"--tensor-model-parallel-size 2 --num-layers {options.layers} --seq-length 16 "
        f"--micro-batch-size 1 --global-batch-size {options.microbatches}"
    )
    flags = [*command.megatron_flags((options.periods + 1) * EVERY, stages=1), *model.split()]
    with tempfile.TemporaryDirectory() as folder:
        jobs.train(Path(folder), flags, env={"MINDSPEED_PERF_DETAIL_EVERY": str(EVERY)})
        lines = run_files.steps(Path(folder))[EVERY - 1 :]
    # Reading and writing a detail step is charged to the next few steps, so whole periods are summed.
    periods = [
        [line["overhead_ms"] for line in lines[first : first + EVERY]]
        for first in range(0, options.periods * EVERY, EVERY)
    ]
    plain_ms = statistics.median(statistics.mean(period[EVERY // 2 :]) for period in periods)
    extra_ms = statistics.median(sum(period) for period in periods) - EVERY * plain_ms
    added = extra_ms / 100 / plain_ms
    print(f"CPU mode, not a GPU. An ordinary step has {plain_ms:.2f} ms of overhead")
    print(f"A detail step adds {extra_ms:.2f} ms, for {lines[0]['details'][2]} detail spans")
    verdict = "met" if added <= MOST_ADDED else "MISSED"
    print(f"Over 100 steps that adds {added:.1%}; target at most {MOST_ADDED:.0%}: {verdict}")
    return int(added > MOST_ADDED)


if __name__ == "__main__":
    sys.exit(main())
