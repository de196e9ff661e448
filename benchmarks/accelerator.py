"""Checks and measures the package on one GPU, within a time budget and most important results first.

With --cpu it only exercises this logic, in CPU mode and on a simulated device, and judges no target.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple
from unittest import mock

import paired
import plan_check
import run_files
import turns

from mindspeed_perf.demo import command
from mindspeed_perf.runtime import session
from mindspeed_perf.schema.details import DetailKind
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.verify import events, processes

DEVICE_JOBS = Path(__file__).resolve().with_name("accelerator_jobs.py")
BUDGET_S = 480
#: For ending a job that hangs: one grace for each of two signals, and Python's own start.
RESERVE_S = 2 * processes.GRACE_S + 5
#: For the jobs to write their records and end, after their last turn. It comes out of the reserve.
FINISH_S = 10
LEAST_STEP_MS = 100
MOST_STEP_RATIO = 1.005
MOST_EVENT_ERROR = 0.01
SIMULATED = "simulated CUDA device, not a GPU"
OFF, ON, CONTROL = "package off", "package on", "package off again"
DETAIL = "a detail step every step"
STOCK, PROFILER = "stock timers at level 2", "torch.profiler"
# 100M parameters in float32, which needs no extension and fits in 8 GiB. The rates keep it from diverging.
GPU_MODEL = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 "
    "--max-position-embeddings 1024 --init-method-std 0.02 --lr 1e-4 --min-lr 1e-5"
)
LAYER_KINDS = {
    DetailKind.LAYER_FORWARD: "forward",
    DetailKind.LAYER_BACKWARD: "backward",
    DetailKind.LAYER_RECOMPUTE: "recomputation",
}
MICROBATCH_SIZE = 2
WARM_UP_STEPS = 3
#: For each round, each job's steps.
Rounds = List[Dict[str, List[turns.Step]]]


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.cpu, self.folder = options, bool(options.cpu), folder
        self.hardware = f"CPU mode on {platform.machine()}, not a GPU" if self.cpu else "no GPU"
        self.missed = False
        #: When the part that is running must end.
        self.deadline_s = 0.0
        self._launches = 0
        self._has_raced = False

    def say(self, text: str, simulated: bool = False) -> None:
        for line in text.splitlines():
            print(f"[{SIMULATED if simulated else self.hardware}] {line}", flush=True)

    def judge(self, target: str, verdict: bool | str) -> str:
        if self.cpu:
            return "not judged"
        verdict = verdict if isinstance(verdict, str) else "met" if verdict else "MISSED"
        self.missed = self.missed or verdict == "MISSED"
        return f"target {target}: {verdict}"

    def scratch(self) -> Path:
        self._launches += 1
        return self.folder / str(self._launches)

    def device_job(self, job: str, on_result: Callable[[Any], None], **variables: str) -> None:
        lines: list[str] = []

        def read(line: str) -> None:
            if line.startswith('{"result"'):
                on_result(json.loads(line)["result"])
            elif line:
                lines.append(line)

        ours = {setting.variable for setting in session.SETTINGS}
        env = {name: value for name, value in command.environment().items() if name not in ours}
        words = [sys.executable, str(DEVICE_JOBS), job, *(["--simulated"] if self.cpu else [])]
        timeout_s = round(self.deadline_s - time.monotonic())
        if processes.run(words, {**env, **variables}, self.scratch(), read, timeout_s):
            raise UserError("\n".join([f"the {job} job failed:", *lines[-15:]]))

    def variant(self, on: bool, flags: str = "") -> turns.Variant:
        batch_size = MICROBATCH_SIZE * self.options.microbatches
        sizes = f"--micro-batch-size {MICROBATCH_SIZE} --global-batch-size {batch_size}"
        return turns.Variant(on, f"{'' if self.cpu else GPU_MODEL} {sizes} {flags}".split())

    def race(
        self, variants: dict[str, turns.Variant], rounds: int, steps: int
    ) -> tuple[Rounds, dict[str, Path]]:
        """As many of the rounds as fit, and each variant's run directory."""
        done: Rounds = []
        # Forking saves each job Megatron's import, but CUDA forbids it. The first jobs start as on a GPU.
        fork, self._has_raced = self.cpu and self._has_raced, True
        if fork:
            # CPU mode announces itself, and Megatron lists the libraries that it misses.
            muted = io.StringIO()
            with mock.patch.dict(os.environ), redirect_stdout(muted), redirect_stderr(muted):
                turns.load_megatron(cpu=True)
        with turns.started(variants, self.scratch(), self.cpu, self.deadline_s, fork) as jobs:
            turns.one_round(jobs, 0, WARM_UP_STEPS, self.deadline_s)
            longest_s = 0.0
            while len(done) < rounds:
                began_s = time.monotonic()
                if done and began_s + 2 * longest_s > self.deadline_s:
                    self.say(f"shortened to fit the time: {len(done)} of {rounds} rounds")
                    break
                done.append(turns.one_round(jobs, len(done), steps, self.deadline_s))
                longest_s = max(longest_s, time.monotonic() - began_s)
            for job in jobs:
                job.finish(self.deadline_s + FINISH_S)
        return done, {job.name: job.run_directory for job in jobs}


def device_checks(bench: Bench) -> None:
    def show(result: dict[str, Any]) -> None:
        if "hardware" in result:
            bench.hardware = result["hardware"]
            bench.say(f"torch {result['torch']}, Python {platform.python_version()}")
            return
        bench.missed = bench.missed or result["error"] is not None
        outcome = "passed" if result["error"] is None else f"FAILED\n{result['error']}"
        bench.say(f"{result['check']}: {outcome}", simulated=bench.cpu)

    bench.device_job("checks", show)


def step_ratio(rounds: Rounds, name: str) -> paired.Median:
    """Of whole turns, so that work which is done only now and then counts too."""
    totals = [{job: sum(step.wall_ms for step in steps) for job, steps in each.items()} for each in rounds]
    return paired.median_range([total[name] / total[OFF] for total in totals])


def compare_losses(losses: dict[str, list[float]]) -> tuple[str, bool]:
    """A sentence, and whether the package is at fault."""
    differing = sum(off != on for off, on in zip(losses[OFF], losses[ON]))
    if not differing:
        return f"identical to the last bit in {len(losses[ON])} steps", False
    if losses[OFF] != losses[CONTROL]:
        return "cannot tell, since two jobs with the package off differ too", False
    return f"DIFFERENT in {differing} of {len(losses[ON])} steps", True


def off_and_on(bench: Bench) -> None:
    variants = {OFF: bench.variant(False), CONTROL: bench.variant(False), ON: bench.variant(True)}
    rounds, folders = bench.race(variants, bench.options.rounds, bench.options.steps)
    steps = {name: [step for each in rounds for step in each[name]] for name in variants}
    sentence, at_fault = compare_losses({name: [step.loss for step in steps[name]] for name in variants})
    bench.missed = bench.missed or at_fault
    bench.say(f"pretrain(), losses off and on: {sentence}")

    lines = run_files.steps(folders[ON])[-len(steps[ON]) :]
    timed = sum(bool(line["device_ms"].get("forward")) for line in lines)
    if timed != len(steps[ON]):
        raise UserError(f"only {timed} of {len(steps[ON])} steps were recorded with device times")
    step_ms = statistics.median(step.wall_ms for step in steps[OFF])
    ratio, control = step_ratio(rounds, ON), step_ratio(rounds, CONTROL)
    verdict = ratio.verdict(MOST_STEP_RATIO)
    if step_ms < LEAST_STEP_MS:
        verdict = f"cannot tell, since it is for steps of {LEAST_STEP_MS} ms or more; raise --microbatches"
    elif abs(control.value - 1) > abs(ratio.value - MOST_STEP_RATIO):
        verdict = "cannot tell, since two jobs with the package off differ by more than the margin"
    verdict = bench.judge(f"at most {MOST_STEP_RATIO}x", verdict)
    estimate_ms = statistics.median(line["overhead_ms"] for line in lines)
    bench.say(
        f"pretrain(), {ON} over off: {ratio.show('.4f', 'x')}; {verdict}\n"
        f"  {(ratio.value - 1) * step_ms:+.2f} ms on a step of {step_ms:.1f} ms with {lines[0]['spans'][2]} "
        f"spans; the recorder's estimate of its host time is {estimate_ms:.2f} ms\n"
        f"  the noise, {CONTROL} over off: {control.show('.4f', 'x')}"
    )


def detail_steps(bench: Bench) -> None:
    """One GPU has no collectives, so this checks the layers' hooks."""
    flags = "--recompute-granularity selective"
    every_step = bench.variant(True, flags)._replace(settings={"MINDSPEED_PERF_DETAIL_EVERY": "1"})
    variants = {OFF: bench.variant(False, flags), CONTROL: bench.variant(False, flags), DETAIL: every_step}
    rounds, folders = bench.race(variants, min(bench.options.rounds, 7), min(bench.options.steps, 2))
    losses = {name: [step.loss for each in rounds for step in each[name]] for name in variants}
    sentence, at_fault = compare_losses({**losses, ON: losses[DETAIL]})
    line = run_files.steps(folders[DETAIL])[-1]
    if "details" not in line or "not_measured" in line:
        raise UserError(f"the layers were not measured: {line.get('not_measured', 'no detail spans')}")
    details = run_files.details(folders[DETAIL], line)
    kinds_ms = {kind: sum(ms for one, ms, _ in details if one == kind) for kind in LAYER_KINDS}
    retained_mib = sum(max(0, size) for kind, _, size in details if kind == DetailKind.LAYER_FORWARD) / 2**20
    complete = all(ms > 0 for ms in kinds_ms.values()) and (retained_mib > 0 or bench.cpu)
    bench.missed = bench.missed or at_fault or not complete
    times = ", ".join(f"{LAYER_KINDS[kind]} {ms:.1f} ms" for kind, ms in kinds_ms.items())
    bench.say(
        f"detail steps with recomputation, losses: {sentence}\n"
        f"  {times}; a forward retains {retained_mib:.0f} MiB; {bench.judge('all above zero', complete)}\n"
        f"  {DETAIL} over off: {step_ratio(rounds, DETAIL).show('.4f', 'x')}"
    )


def event_truth(bench: Bench) -> None:
    def show(row: dict[str, float]) -> None:
        verdict = bench.judge(f"within {MOST_EVENT_ERROR:.0%}", abs(row["ratio"] - 1) <= MOST_EVENT_ERROR)
        bench.say(f"event timers, {events.SpanAccuracy(**row).describe()}; {verdict}", simulated=bench.cpu)

    bench.device_job("events", show)


def starvation(bench: Bench) -> None:
    for mode, expected in (("off", "fails"), ("auto", "survives")):
        results: list[dict[str, Any]] = []
        bench.device_job("starvation", results.append, MINDSPEED_PERF_CLEAN=mode, MINDSPEED_PERF_RECORD="0")
        outcome = "survives" if results[0]["survived"] else "fails"
        bench.say(
            f"{results[0]['wanted_gib']:g} GiB outside the allocator, cleaning {mode}: {outcome} with "
            f"{results[0]['free_gib']:.2f} GiB free; {bench.judge(expected, outcome == expected)}",
            simulated=bench.cpu,
        )


def alternatives(bench: Bench) -> None:
    profiled = f"--profile --use-pytorch-profiler --profile-step-start 1 --profile-step-end {turns.ENDLESS}"
    variants = {
        OFF: bench.variant(False),
        STOCK: bench.variant(False, "--timing-log-level 2"),
        PROFILER: bench.variant(False, profiled),
    }
    # Few steps, since the profiler keeps every operator in memory.
    rounds, _ = bench.race(variants, min(bench.options.rounds, 9), min(bench.options.steps, 4))
    if not all(step.profiled for each in rounds for step in each[PROFILER]):
        raise UserError("the profiler did not run")
    for name in (STOCK, PROFILER):
        bench.say(f"pretrain(), {name} over off: {step_ratio(rounds, name).show('.4f', 'x')}")


class Part(NamedTuple):
    title: str
    run: Callable[[Bench], None]
    #: With less time left, it is skipped.
    least_s: float
    #: The most of the budget that it may take, so that one which hangs leaves time for the others.
    share: float


def requested_trace(bench: Bench) -> None:
    def show(row: dict[str, float]) -> None:
        ratio = row["after_over_before"]
        verdict = bench.judge("kernels, and at most 1.05x", row["kernels"] > 0 and ratio <= 1.05)
        bench.say(
            f"a trace of {row['operators']} operators and {row['kernels']} kernels: "
            f"a pause of {row['pause_s']:.2f} s; steps afterwards over before: {ratio:.3f}x; {verdict}"
        )

    bench.device_job("trace", show)


PARTS = (
    Part("the device checks", device_checks, 15, 0.2),
    Part("pretrain() with the package off and on", off_and_on, 40, 0.5),
    Part("detail steps", detail_steps, 40, 0.25),
    Part("a plan against a rerun", plan_check.check, 40, 0.2),
    Part("event timers against wall time", event_truth, 10, 0.15),
    Part("cleaning for an allocation outside the allocator", starvation, 15, 0.2),
    Part("a trace on request", requested_trace, 15, 0.15),
    Part("stock timers and torch.profiler", alternatives, 60, 0.4),
)


def run_parts(bench: Bench, budget_s: float) -> bool:
    """Returns whether all of them ran. One that breaks does not cost the others."""
    began_s, complete = time.monotonic(), True
    for part in PARTS:
        now_s = time.monotonic()
        allowed_s = min(began_s + budget_s - RESERVE_S - now_s, part.share * budget_s)
        if allowed_s < part.least_s:
            complete = False
            bench.say(f"skipped for lack of time: {part.title}")
            continue
        bench.deadline_s = now_s + allowed_s
        try:
            part.run(bench)
        except UserError as error:
            complete = False
            bench.say(f"not measured: {part.title}: {error}")
            if bench.hardware == "no GPU":
                break
    bench.say(f"took {time.monotonic() - began_s:.0f} s of {budget_s:g}")
    return complete


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cpu", action="store_true", help="exercise the logic without a GPU")
    add("--seconds", type=int, default=BUDGET_S, help="the time budget (default: %(default)s)")
    add("--rounds", type=int, default=21, help="turns of each job (default: %(default)s)")
    add("--steps", type=int, default=10, help="steps in a turn (default: %(default)s)")
    add("--microbatches", type=int, default=4, help="in a step (default: %(default)s)")
    options = parser.parse_args()
    if min(options.seconds, options.rounds, options.steps, options.microbatches) < 1:
        parser.error("--seconds, --rounds, --steps and --microbatches must be 1 or more")
    # Absolute, since the jobs run in the scratch folder.
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    bench = Bench(options, Path(tempfile.mkdtemp(prefix="mindspeed-perf-accelerator-")).resolve())
    os.chdir(bench.folder)
    complete = run_parts(bench, options.seconds)
    if complete and not bench.missed:
        shutil.rmtree(bench.folder)
        return 0
    bench.say(f"logs are in {bench.folder}")
    return 1 if bench.missed else 2


if __name__ == "__main__":
    sys.exit(main())
