"""A recorded span's whole life in this checkout, over the same in another git revision.

That life is the lookup through Megatron's `Timers` at level 0, start, stop, read, encode and write.
Each version runs in a process of its own, taking short turns, with only torch's C calls stubbed.
The cost is the CPU time of all threads. Needs Megatron on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import paired
import run_files

ROOT = Path(__file__).resolve().parents[1]
TARGET = 0.5
#: Short turns, because the machine's speed changes from one tenth of a second to the next.
SPANS_PER_TURN, TURNS_PER_ROUND = 800, 25
NAMES = ("forward-compute", "backward-compute")
#: Longer than the writer sleeps, so that each round pays for its own writing.
WRITER_WAIT_S = 0.6
_timers: Any = None


def start_worker(source: Path, run: Path) -> None:
    global _timers
    warnings.simplefilter("ignore")  # Megatron lists the libraries that it misses.
    sys.path.insert(0, str(source))
    os.environ.update(MINDSPEED_PERF_DIR=str(run))
    patch = importlib.import_module("mindspeed_perf.patch")
    assert source in Path(str(patch.__file__)).parents, patch.__file__
    module = importlib.import_module("megatron.core.timers")
    importlib.import_module("stubbed").install()
    _timers = module.Timers(0, "max")
    gc.freeze()  # Or a full collection of torch's objects would land on one round.


def one_turn(steps: int, spans_per_step: int) -> None:
    from mindspeed_perf import record_step

    timers, names = _timers, [NAMES[number % 2] for number in range(spans_per_step)]
    for _ in range(steps):
        with record_step():
            for name in names:
                timers(name, log_level=2).start()
                timers(name).stop()


def one_round(workers: list[ProcessPoolExecutor], steps: int, spans_per_step: int) -> list[float]:
    """Each worker's CPU seconds for a span."""
    began_s = [worker.submit(time.process_time).result() for worker in workers]
    for _ in range(TURNS_PER_ROUND):
        for worker in workers:
            worker.submit(one_turn, steps, spans_per_step).result()
    time.sleep(WRITER_WAIT_S)
    ended_s = [worker.submit(time.process_time).result() for worker in workers]
    return [
        (end - begin) / (TURNS_PER_ROUND * steps * spans_per_step) for begin, end in zip(began_s, ended_s)
    ]


def stop_worker() -> None:
    importlib.import_module("mindspeed_perf").undo()


def extract(revision: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "-C", str(ROOT), "archive", revision, "mindspeed_perf"])
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="fdb5cab", metavar="REVISION")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--spans-per-step", type=int, default=200)
    options = parser.parse_args()
    steps = max(1, SPANS_PER_TURN // max(20, options.spans_per_step))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = {"this checkout": ROOT, options.against: extract(options.against, folder / "source")}
        runs = {version: folder / f"run-{number}" for number, version in enumerate(sources)}
        spawn = multiprocessing.get_context("spawn")
        workers = {
            version: ProcessPoolExecutor(1, spawn, start_worker, (source, runs[version]))
            for version, source in sources.items()
        }
        rounds = [
            one_round(list(workers.values()), steps, options.spans_per_step)
            for _ in range(options.rounds + 1)
        ][1:]  # The first warms up.
        for version, worker in workers.items():
            worker.submit(stop_worker).result()
            worker.shutdown()
            expected = (options.rounds + 1) * TURNS_PER_ROUND * steps * options.spans_per_step
            found = run_files.timed_spans(runs[version])
            if found != expected:
                sys.exit(f"{version}: {found} of {expected} spans reached the disk with a device time")

    print(
        f"Stubbed CUDA, {options.spans_per_step} spans a step; all {expected} are on disk with device times"
    )
    for version, values in zip(sources, zip(*rounds)):
        print(f"{version:16} {statistics.median(values) * 1e6:6.2f} us a span")
    ratio = paired.median_range([ours / theirs for ours, theirs in rounds])
    print(f"Ratio: {ratio.show('.3f', 'x')}; target {TARGET}x: {ratio.verdict(TARGET)}")
    return int(ratio.low > TARGET)


if __name__ == "__main__":
    sys.exit(main())
