"""How `report` and `trace` scale with steps and ranks, on simulated runs.

    python benchmarks/report_scale.py [steps] [large] [wide] [--scale 0.1] [--keep DIR]

Each run is written to a temporary folder and deleted, unless --keep is given.
The largest needs about 9 GB of disk.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

ROOT = Path(__file__).resolve().parents[1]
STAGES, MICROBATCHES = 8, 46  # About 200 spans for each rank and step.
STEPS_WITH_SPANS = 24
BYTES_PER_STEP_LINE, SPAN_BYTES = 700, 32


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.wall_s:.1f} s ({self.cpu_s:.1f} s of CPU), {self.peak_gb:.2f} GB"


def write_job(folder: str, ranks: int, steps: int) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.synthetic.long_runs import write_long_run
    from tests.support.synthetic_job import Job, SlowRank

    job = Job(
        stages=STAGES,
        dp=ranks // STAGES,
        microbatches=MICROBATCHES,
        steps=min(steps, STEPS_WITH_SPANS),
        clock_skew_s=2,
        fault=SlowRank(rank=ranks // 2),
    )
    write_long_run(folder, job, steps)  # type: ignore[no-untyped-call]


@contextmanager
def simulated_run(ranks: int, steps: int, keep: str | None) -> Iterator[str]:
    if keep is not None:
        os.makedirs(keep, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=keep) as scratch:
        folder = os.path.abspath(os.path.join(keep or scratch, f"{ranks}x{steps}"))
        if not os.path.isdir(folder):
            needed = ranks * (steps * BYTES_PER_STEP_LINE + STEPS_WITH_SPANS * 200 * SPAN_BYTES)
            if shutil.disk_usage(scratch).free < 1.2 * needed:
                raise SystemExit(
                    f"this needs {needed / 1e9:.0f} GB free in {scratch}; set TMPDIR, or lower --scale"
                )
            draft = os.path.join(scratch, "draft")  # So that half a run is never kept.
            # In a process of its own: a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_job, draft, ranks, steps).result()
            os.rename(draft, folder)
        yield folder


def measure(*words: str) -> tuple[Cost, bytes]:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began_s = time.perf_counter()
        command = [sys.executable, "-m", "mindspeed_perf", *words]
        process = subprocess.Popen(command, stdout=output, stderr=errors, cwd=ROOT)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began_s
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{words[0]} failed: {errors.read().decode()}")
        peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Cost(wall_s, usage.ru_utime + usage.ru_stime, peak_gb), output.read()


def measure_report(folder: str, ranks: int, steps: int, *options: str) -> Cost:
    cost, output = measure("report", folder, "--json", *options)
    report = json.loads(output)
    first = report["findings"][0]
    if (report["ranks"], report["steps"], first["cause"], first["ranks"]) != (
        ranks,
        steps,
        "slow_rank",
        [ranks // 2],
    ):
        raise SystemExit("the report did not cover the whole job, or missed its slow rank")
    print(f"report {' '.join(options)}".strip() + f", {ranks:,} ranks x {steps:,} steps: {cost}", flush=True)
    return cost


def meets(title: str, value: float, most: float) -> bool:
    print(f"  {title:<28}{value:8.2f}   at most {most:<4} {'met' if value <= most else 'MISSED'}", flush=True)
    return value <= most


def ten_times_the_steps(scale: float, keep: str | None) -> list[bool]:
    costs = []
    for steps in (int(20_000 * scale), int(200_000 * scale)):
        with simulated_run(64, steps, keep) as folder:
            costs.append(measure_report(folder, 64, steps))
    short, long = costs
    return [
        meets("Time ratio", long.wall_s / short.wall_s, 2),
        meets("Memory ratio", long.peak_gb / short.peak_gb, 1.5),
    ]


def large_run(scale: float, keep: str | None) -> list[bool]:
    ranks, steps = 1024, max(100, int(10_000 * scale))
    with simulated_run(ranks, steps, keep) as folder:
        whole = measure_report(folder, ranks, steps)
        met = [meets("Seconds", whole.wall_s, 30), meets("GB", whole.peak_gb, 2)]
        window = measure_report(folder, ranks, steps, "--steps", f"{steps - 99}:{steps}")
        met.append(meets("Seconds", window.wall_s, 10))
        with tempfile.TemporaryDirectory() as output:
            trace, _ = measure("trace", folder, "-o", os.path.join(output, "trace.json"))
        print(f"trace over three steps: {trace}")
        met.append(meets("Seconds", trace.wall_s, 10))
    with simulated_run(ranks, steps // 5, keep) as folder:
        short = measure_report(folder, ranks, steps // 5)
    # Only the indexes and the events grow with the steps, and they do so in proportion.
    reach = (200_000 - steps) / (steps - steps // 5)
    cpu_s = whole.cpu_s + max(0.0, whole.cpu_s - short.cpu_s) * reach
    peak_gb = whole.peak_gb + max(0.0, whole.peak_gb - short.peak_gb) * reach
    print(f"200,000 steps, estimated by a line through those two: {cpu_s:.0f} s of CPU, {peak_gb:.1f} GB")
    return met


def wide_run(scale: float, keep: str | None) -> list[bool]:
    ranks = max(2, int(16_384 * scale) // STAGES) * STAGES
    with simulated_run(ranks, 10, keep) as folder:
        cost = measure_report(folder, ranks, 10)
        spans = sum(path.stat().st_size for path in Path(folder).glob("*/*.spans")) / SPAN_BYTES
        size = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
    return [
        meets("Seconds", cost.wall_s, 60),
        meets("GB", cost.peak_gb, 4),
        meets("Bytes a span, with all files", size / spans, 40),
    ]


def main() -> int:
    cases = {"steps": ten_times_the_steps, "large": large_run, "wide": wide_run}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the runs; the targets are for 1")
    parser.add_argument("--keep", metavar="DIR", help="keeps the runs there, and uses those that it finds")
    options = parser.parse_args()
    if not set(options.cases) <= set(cases) or options.scale < 0.01:
        parser.error(f"the cases are {', '.join(cases)}, and --scale is at least 0.01")
    met = [each for name in options.cases or cases for each in cases[name](options.scale, options.keep)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
