"""How `report` scales: its time and memory on a large simulated job, and on ten times the steps.

    python benchmarks/report_scale.py [--ranks 1024] [--steps 100]

The longer job keeps span detail for its newest `--steps` steps only, as rotation would leave it.
At full size it needs about 1.5 GB of disk, and 5 GB of memory to simulate the longer job.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGES, MICROBATCHES = 8, 46  # About 200 spans for each rank and step.
MOST_SECONDS, MOST_GB, MOST_RATIO, MOST_BYTES_PER_SPAN = 60, 4, 10, 40


@dataclass
class Measurement:
    seconds: float
    peak_gb: float
    spans: int
    span_bytes: int
    step_file_bytes: int


def write_job(folder: str, ranks: int, steps: int, steps_with_spans: int) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.synthetic_job import Job, SlowRank, write_run

    job = Job(
        stages=STAGES,
        dp=ranks // STAGES,
        microbatches=MICROBATCHES,
        steps=steps,
        steps_with_spans=steps_with_spans,
        clock_skew_s=2,
        fault=SlowRank(rank=ranks // 2),
    )
    write_run(folder, job)  # type: ignore[no-untyped-call]


def time_report(folder: str, ranks: int, steps: int) -> tuple[float, float]:
    """The whole process's seconds, and its peak resident memory in GB."""
    command = [sys.executable, "-m", "mindspeed_perf", "report", folder, "--json"]
    with tempfile.TemporaryFile() as output:
        began_s = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, cwd=ROOT)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began_s
        output.seek(0)
        summary = {} if process.returncode else json.load(output)
    if (summary.get("ranks"), summary.get("steps")) != (ranks, steps):
        raise SystemExit("the report failed, or did not cover the whole job")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def count_spans(step_file: Path) -> int:
    """Those whose segment is on disk, as the step file counts them."""
    segments = {int(path.suffixes[-2][1:]) for path in step_file.parent.glob("*.spans")}
    with step_file.open() as file:
        places = [line["spans"] for line in map(json.loads, file) if line["type"] == "step"]
    return sum(count for segment, _, count in places if segment in segments)


def measure(ranks: int, steps: int, steps_with_spans: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own: a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_job, args=(folder, ranks, steps, steps_with_spans))
        writer.start()
        writer.join()
        if writer.exitcode:
            raise SystemExit("the job could not be simulated")
        seconds, peak_gb = time_report(folder, ranks, steps)
        step_files = list(Path(folder).glob("*/*.steps.jsonl"))
        return Measurement(
            seconds,
            peak_gb,
            spans=sum(map(count_spans, step_files)),
            span_bytes=sum(path.stat().st_size for path in Path(folder).glob("*/*.spans")),
            step_file_bytes=sum(path.stat().st_size for path in step_files),
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, help=f"a multiple of {STAGES} (default: 1024)")
    parser.add_argument("--steps", type=int, default=100, help="in the shorter job (default: 100)")
    options = parser.parse_args()
    ranks, steps = options.ranks, options.steps
    if ranks < 1 or ranks % STAGES or steps < 1:
        parser.error(f"--ranks takes a positive multiple of {STAGES}, and --steps a positive number")

    short, long = (measure(ranks, count, steps) for count in (steps, 10 * steps))
    print(f"{ranks:,} ranks x {steps:,} steps x {short.spans / ranks / steps:.0f} spans")
    print(
        f"{10 * steps:,} steps, with span detail for the newest {steps:,}: "
        f"{long.seconds:.1f} s, {long.peak_gb:.2f} GB"
    )
    with_step_files = (short.span_bytes + short.step_file_bytes) / short.spans
    results = (
        ("Report time (s)", short.seconds, MOST_SECONDS),
        ("Peak memory (GB)", short.peak_gb, MOST_GB),
        ("Time ratio for ten times the steps", long.seconds / short.seconds, MOST_RATIO),
        ("Bytes per span", short.span_bytes / short.spans, MOST_BYTES_PER_SPAN),
        ("Bytes per span, step files included", with_step_files, MOST_BYTES_PER_SPAN),
    )
    for title, value, most in results:
        print(f"{title:<37}{value:8.2f}   at most {most:<3} {'met' if value <= most else 'MISSED'}")
    return int(any(value > most for _, value, most in results))


if __name__ == "__main__":
    sys.exit(main())
