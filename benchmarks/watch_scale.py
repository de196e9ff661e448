"""How long a refresh of `watch` takes, for a young job and an old one, and whether its memory stays flat.

    python benchmarks/watch_scale.py [--ranks 1024] [--steps 2000 10000] [--refreshes 40] [--keep DIR]

The jobs are those of report_scale.py. Each is copied, and the copy gets new steps before every refresh.
The largest needs about 9 GB of disk, and its copy as much again. It needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from report_scale import STEPS_WITH_SPANS, meets, simulated_run

from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX

STEPS_PER_REFRESH = 2


class Refresh(NamedTuple):
    wall_s: float
    cpu_s: float
    resident_gb: float


def add_steps(path: Path) -> None:
    """Repeats the steps that have spans."""
    with path.open("r+b") as file:
        file.seek(max(0, path.stat().st_size - 2**15))
        lines = [line for line in file.read().splitlines()[1:] if line.startswith(b'{"type":"step"')]
        last = json.loads(lines[-1])
        for line in map(json.loads, lines[-STEPS_WITH_SPANS:][:STEPS_PER_REFRESH]):
            last = {**line, "step": last["step"] + 1, "start_s": last["start_s"] + last["step_ms"] / 1e3}
            file.write(json.dumps(last, separators=(",", ":")).encode() + b"\n")
    beat = {"time_s": time.time(), "state": "running", "step": last["step"] + 1}
    Path(str(path).replace(STEPS_SUFFIX, HEARTBEAT_SUFFIX)).write_text(json.dumps(beat))


def follow(folder: str, ranks: int, count: int) -> list[Refresh]:
    watcher, refreshes = Watcher([folder]), []
    paths = sorted(Path(folder).glob("*/*" + STEPS_SUFFIX))
    for _ in range(count + 1):
        for path in paths:
            add_steps(path)
        began_s, cpu_began_s = time.perf_counter(), time.process_time()
        snapshot = watcher.refresh()
        wall_s, cpu_s = time.perf_counter() - began_s, time.process_time() - cpu_began_s
        faults = snapshot.diagnosis.continuing_faults if snapshot.diagnosis else []
        if [(each.cause, each.ranks) for each in faults] != [("slow_rank", [ranks // 2])]:
            raise SystemExit(f"a refresh missed the slow rank, or named more: {snapshot.problem or faults}")
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        refreshes.append(Refresh(wall_s, cpu_s, pages * os.sysconf("SC_PAGE_SIZE") / 1e9))
    return refreshes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, nargs="+", default=[2000, 10_000], help="the youngest first")
    parser.add_argument("--refreshes", type=int, default=40)
    parser.add_argument("--keep", metavar="DIR", help="keep the runs there, and use them again")
    options = parser.parse_args()
    met, means_s = [], []
    for steps in options.steps:
        with simulated_run(
            options.ranks, steps, options.keep
        ) as folder, tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            with ProcessPoolExecutor(1) as process:  # So that each has its own memory.
                first, *later = process.submit(follow, copy, options.ranks, options.refreshes).result()
        means_s.append(statistics.mean(each.cpu_s for each in later))
        half = len(later) // 2
        early_gb, late_gb = (max(each.resident_gb for each in own) for own in (later[:half], later[half:]))
        print(
            f"{options.ranks:,} ranks x {steps:,} steps: first look {first.wall_s:.1f} s; "
            f"a refresh {means_s[-1]:.2f} s of CPU, at most {max(each.cpu_s for each in later):.2f} s; "
            f"{late_gb:.2f} GB"
        )
        met.append(meets("Longest refresh, seconds", max(each.wall_s for each in later), 2))
        met.append(meets("Memory, second half to first", late_gb / early_gb, 1.1))
    met.append(meets("CPU time, oldest to youngest", means_s[-1] / means_s[0], 1.25))
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
