"""How long `plan` takes for 1,024 ranks and 128 layers, on simulated runs.

    python benchmarks/plan_scale.py [CASE ...] [--keep DIR]

Each run is written to a temporary folder and deleted, unless --keep is given. `long` needs 9 GB of disk.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from report_scale import ROOT, measure, meets

RANKS, LAYERS, STEPS_WITH_SPANS, MOST_SECONDS = 1024, 128, 10, 30


class Case(NamedTuple):
    stages: int
    tp: int
    microbatches: int
    steps: int = STEPS_WITH_SPANS


CASES = {
    "pp8": Case(stages=8, tp=1, microbatches=32),
    "pp16": Case(stages=16, tp=8, microbatches=64),
    "pp64": Case(stages=64, tp=8, microbatches=256),
    "long": Case(stages=8, tp=1, microbatches=32, steps=10_000),
}


def write_job(folder: str, case: Case) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.synthetic.long_runs import write_long_run
    from tests.support.synthetic_job import Job, StageImbalance

    job = Job(
        stages=case.stages,
        tp=case.tp,
        dp=RANKS // (case.stages * case.tp),
        layers=LAYERS,
        microbatches=case.microbatches,
        steps=STEPS_WITH_SPANS,
        fault=StageImbalance(),
    )
    write_long_run(folder, job, case.steps)  # type: ignore[no-untyped-call]


def is_quick_enough(name: str, keep: str | None) -> bool:
    case = CASES[name]
    with tempfile.TemporaryDirectory(dir=keep) as scratch:
        folder = os.path.abspath(os.path.join(keep or scratch, f"plan-{name}"))
        if not os.path.isdir(folder):
            draft = os.path.join(scratch, "draft")  # So that half a run is never kept.
            # In a process of its own: a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_job, draft, case).result()
            os.rename(draft, folder)
        cost, output = measure("plan", folder, "--json")
    if not json.loads(output)["candidates"]:
        raise SystemExit("the plan found nothing for a job whose last stage is too slow")
    sizes = f"PP {case.stages}, TP {case.tp}, {case.microbatches} microbatches, {case.steps:,} steps"
    print(f"plan, {sizes}: {cost}")
    return meets("Seconds", cost.wall_s, MOST_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--keep", metavar="DIR", help="keeps the runs there, and uses those that it finds")
    options = parser.parse_args()
    if not set(options.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    if options.keep:
        os.makedirs(options.keep, exist_ok=True)
    met = [is_quick_enough(name, options.keep) for name in options.cases or CASES]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
