"""How well `mindspeed-perf plan` predicts, with Megatron's real `pretrain()` on the simulated cluster.

    python benchmarks/plan_accuracy.py [--seed 7] [--only TEXT] [--keep FOLDER]

It trains a job, asks `plan --json` about a change or for its best configuration, applies the printed flags,
and trains again. The truth comes from the simulator, not from the package's records.

A seed draws the models' sizes, their costs and the links' speeds. Seeds 0 and 1 are for tuning. Published
figures come from seeds that nothing was tuned on.

Time      The error of the step time. A new micro-batch size is judged only by its printed range.
Memory    The error of the peak of allocated memory, on the stage that is furthest off.
Baseline  "Nothing changes": a sample takes as long as before, and each stage needs as much memory. With
          another number of stages, the fullest stages are compared.
Harm      Megatron refuses the flags, a recommendation is slower or runs out of memory, or `fits` is true
          and the job runs out of memory.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Iterator, Sequence

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.planning.scenarios import Scenario, draw
from tests.support.planning.training import Trainer
from tests.support.planning.trials import Refused, Trial, try_out
from tests.support.simulated_cluster import Cluster

MEDIAN_TARGET, WORST_TARGET = 0.03, 0.08
FEWEST_CHANGES = 20


def run_scenario(scenario: Scenario, trainer: Trainer) -> Iterator[Trial | Refused]:
    before = trainer.train_base(scenario)
    if before.failure:
        raise SystemExit(f"The job '{scenario.name}' failed: {before.failure}")
    peaks = ", ".join(f"{peak / 2**20:.1f}" for peak in before.peak_bytes)
    print(f"\n{scenario.name}: {before.step_ms:.0f} ms, {peaks} MiB, in {before.run}")
    for question in scenario.questions:
        print(f"  plan RUN {question}", flush=True)
        try:
            trial = try_out(before, question, trainer.train)
        except Refused as refusal:
            print(f"      REFUSED: {refusal}")
            yield refusal
            continue
        if trial is None:
            print("      nothing better was found")
        else:
            show(trial)
            yield trial


def show(trial: Trial) -> None:
    candidate = trial.candidate
    removed = f", without {' '.join(candidate['remove_flags'])}" if candidate["remove_flags"] else ""
    print(f"      {' '.join(candidate['flags'])}{removed}")
    if trial.harm:
        print(f"      HARM: {trial.harm}")
    if trial.after.failure:
        print(f"      did not train; fits: {candidate['fits']}")
        return
    low, high = candidate["step_ms_range"]
    print(
        f"      time {trial.time_error:+.1%} (baseline {trial.time_error_of_no_change:+.1%}), "
        f"{trial.after.step_ms:.0f} ms {'in' if trial.time_is_in_range else 'OUTSIDE'} {low:.0f}-{high:.0f}; "
        f"memory {trial.memory_error:+.1%} (baseline {trial.memory_error_of_no_change:+.1%}), "
        f"{'in' if trial.memory_is_in_range else 'OUTSIDE'} its range; fits: {candidate['fits']}"
    )


def show_row(title: str, figure: str, target: str = "", is_met: bool = True) -> None:
    verdict = f"target {target}: {'met' if is_met else 'missed'}" if target else ""
    print(f"{title:<44}{figure:<36}{verdict}".rstrip())


def show_errors(title: str, errors: Sequence[float], baseline: Sequence[float]) -> None:
    for name, figure, target in (("median", statistics.median, MEDIAN_TARGET), ("worst", max, WORST_TARGET)):
        if errors:
            ours, theirs = figure(map(abs, errors)), figure(map(abs, baseline))
            text = f"{ours:.1%} (nothing changes: {theirs:.1%})"
            show_row(f"{title}, {name} of {len(errors)}", text, f"{target:.0%}", ours <= target)


def show_share(title: str, marks: Sequence[bool], target: str = "") -> None:
    is_met = all(marks) if target == "all" else not any(marks)
    show_row(title, f"{sum(marks)} of {len(marks)}", target, is_met)


def summarize(answers: Sequence[Trial | Refused]) -> None:
    trials = [answer for answer in answers if isinstance(answer, Trial)]
    trained = [trial for trial in trials if not trial.after.failure]
    timed = [trial for trial in trained if not trial.changes_micro_batch]
    show_row("Changes that trained", str(len(trained)), str(FEWEST_CHANGES), len(trained) >= FEWEST_CHANGES)
    show_errors(
        "Step time", [one.time_error for one in timed], [one.time_error_of_no_change for one in timed]
    )
    show_errors(
        "Peak memory",
        [one.memory_error for one in trained],
        [one.memory_error_of_no_change for one in trained],
    )
    resized = [trial.time_is_in_range for trial in trained if trial.changes_micro_batch]
    show_share("Time in its range, new micro-batch size", resized, "all")
    show_share("Time in its range, other changes", [trial.time_is_in_range for trial in timed])
    show_share("Memory in its range on every stage", [trial.memory_is_in_range for trial in trained])
    for title, is_search in (("Recommendations that did harm", True), ("Other answers that did harm", False)):
        show_share(title, [bool(one.harm) for one in trials if one.is_recommended is is_search], "none")
    show_share("Questions that were refused", [isinstance(answer, Refused) for answer in answers], "none")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the jobs with this in their name")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the runs here, and reuse those there"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Cluster(Path(scratch))) as cluster:
        trainer = Trainer(cluster, (options.keep or Path(scratch)).resolve())
        scenarios = [scenario for scenario in draw(options.seed) if options.only in scenario.name]
        answers = [answer for scenario in scenarios for answer in run_scenario(scenario, trainer)]
    print(f"\nSimulated cluster, seed {options.seed}")
    summarize(answers)


if __name__ == "__main__":
    main()
