"""How often the report's verdict and findings are right, on seeded simulated jobs.

    python benchmarks/verdict_accuracy.py [--seeds 0:500] [--processes 2] [--misses]
    python benchmarks/verdict_accuracy.py --seed 17       # shows that job, and keeps its folder

Seeds below 200000 are for tuning. Published figures come from seeds that nothing was tuned on.

A job has 2 to 32 ranks in any layout, and 60 to 160 steps. A quarter have no fault, and the others one to
three, which last, start, end, drift, recur or strike at random. Three in ten restart, some on another host or
with other flags. Any may have evaluations, cheap checkpoints, a change of batch size, and heavy-tailed noise
that costs up to 1.5%; a healthy one may speed up. No fault is drawn that leaves no trace, such as all compute
being slow from the first step. A fault lasts at least 12 steps, or strikes at least three times.

Only the JSON is read, and the bubble is ignored. The rules:

Cost      The share of the time that the same job, with the same noise, saves without that fault alone.
          It is taken over the fault's steps and, for a steady fault, also over the latest 20. A heavy stage
          is fixed by the best split of whole layers, or by removing its extra work. So a cost is a range.
Match     A finding matches a fault if it has its cause, overlaps its steps, is right about whether it has
          ended, and names its ranks. A slow rank or host may be named with its TP and EP group, and no more.
First     Scored if a continuing fault surely costs 5%. The first finding must match it, or another that
          may cost within 2 points of it. A finding of a true leak, which costs no time, may come before.
Gain      In the same jobs, that fault's finding must be within 3 points of the true gain between the
          finding's own steps. A missing finding or gain is a miss.
Ended     Each ended fault that surely cost over 5% of its own steps must have a matching finding.
Accused   A healthy job is accused by any finding, ended or not, and by `degraded` or `down`. The steps before
          a speed-up may be called a `job_slowdown` that has ended.
Clear     No job whose faults cost 10% of its latest 20 steps may be `healthy`.

Two names are both right where the data cannot tell them apart:

- `slow_rank` and `stage_imbalance`, if one rank or host is the whole first or last stage and was always slow.
- `slow_rank` and `job_slowdown`, if the rank's group or the host is the whole job.
- `slow_link` and `exposed_communication`, if the job has only one such link or group.
- `exposed_communication` and `job_slowdown`, if all such transfers changed during the job.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.accuracy.scoring import MEASURES, Result, judge, tally


def seed_range(text: str) -> range:
    first, end = map(int, text.split(":"))
    return range(first, end)


def judge_and_discard(seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return judge(seed, Path(folder))


def show(result: Result) -> None:
    misses = [f"{mark.measure} {mark.about}".strip() for mark in result.marks if not mark.right]
    print(f"Seed {result.seed}: {'missed ' + '; '.join(misses) if misses else 'right'}")
    print("    " + result.description.replace("\n", "\n    "), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=seed_range, default=range(500), metavar="FIRST:END")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--misses", action="store_true", help="show each miss: job, truth and findings")
    parser.add_argument("--seed", type=int, help="show this job, and keep its folder")
    options = parser.parse_args()
    if options.seed is not None:
        folder = Path(tempfile.mkdtemp(prefix=f"seed-{options.seed}-"))
        show(judge(options.seed, folder))
        print(f"The run is in {folder}")
        return
    results = []
    with ProcessPoolExecutor(options.processes) as pool:
        for result in pool.map(judge_and_discard, options.seeds):
            results.append(result)
            if options.misses and not all(mark.right for mark in result.marks):
                show(result)
    print(f"{len(results)} simulated jobs, seeds {options.seeds.start} to {options.seeds.stop - 1}")
    for name, (right, scored) in tally(results).items():
        title, target = MEASURES[name]
        if scored:
            met = (
                f"  target {target:.0%}: {'met' if right >= target * scored else 'missed'}" if target else ""
            )
            print(f"{title:<50}{right:>4} of {scored:<4}{right / scored:>7.1%}{met}")


if __name__ == "__main__":
    main()
