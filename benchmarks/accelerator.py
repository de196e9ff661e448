"""Measures on one GPU: the cost of recording, the truth of event timers, and what cleaning rescues.

With --cpu it only exercises this logic, in CPU mode and on a simulated device, and judges no target.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mindspeed_perf import features, settings
from mindspeed_perf.demo import command
from mindspeed_perf.errors import UserError
from mindspeed_perf.verify import events, processes, witness
from mindspeed_perf.verify.launch import launch
from mindspeed_perf.verify.training_log import WARM_UP_LINES

ROOT = Path(__file__).resolve().parents[1]
DEVICE_JOBS = ROOT / "benchmarks" / "accelerator_jobs.py"
TIMEOUT_S = 900
LEAST_STEP_MS = 100
MOST_STEP_RATIO = 1.005
MOST_EVENT_ERROR = 0.01
FEWEST_STEPS = WARM_UP_LINES + 2
SIMULATED = "simulated CUDA device, not a GPU"
BASELINE, RECORDING = "unpatched, level 0", "recording on, level 0"
MICROBATCH_SIZE, MICROBATCHES = 2, 8
# 100M parameters in float32, which needs no extension and fits in 8 GiB. The rates keep it from diverging.
GPU_MODEL = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 "
    "--max-position-embeddings 1024 --init-method-std 0.02 --lr 1e-4 --min-lr 1e-5"
)


class Variant(NamedTuple):
    on: bool
    flags: str


def variants(steps: int) -> dict[str, Variant]:
    profiled = f"--profile --use-pytorch-profiler --profile-step-start 1 --profile-step-end {steps}"
    return {
        BASELINE: Variant(False, "--timing-log-level 0"),
        RECORDING: Variant(True, "--timing-log-level 0"),
        "stock timers, level 2": Variant(False, "--timing-log-level 2"),
        "torch.profiler": Variant(False, f"--timing-log-level 0 {profiled}"),
    }


class Bench:
    def __init__(self, cpu: bool, folder: Path) -> None:
        self.cpu, self.folder = cpu, folder
        self.missed = False
        self._launches = 0
        ours = {setting.variable for setting in settings.ALL}
        self.env = {name: value for name, value in command.environment().items() if name not in ours}
        # Absolute, since the jobs run in the scratch folder.
        paths = [str(ROOT), *filter(None, self.env.get("PYTHONPATH", "").split(os.pathsep))]
        self.env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
        self.hardware = f"CPU mode on {platform.machine()}, not a GPU"

    def say(self, text: str, simulated: bool = False) -> None:
        for line in text.splitlines():
            print(f"[{SIMULATED if simulated else self.hardware}] {line}", flush=True)

    def judge(self, target: str, met: bool) -> str:
        if self.cpu:
            return "not judged"
        self.missed = self.missed or not met
        return f"target {target}: {'met' if met else 'MISSED'}"

    def scratch(self) -> Path:
        self._launches += 1
        return self.folder / str(self._launches)

    def device_job(self, job: str, **variables: str) -> Any:
        words = [sys.executable, str(DEVICE_JOBS), job, *(["--simulated"] if self.cpu else [])]
        lines: list[str] = []
        status = processes.run(words, {**self.env, **variables}, self.scratch(), lines.append, TIMEOUT_S)
        results = [line for line in lines if line.startswith('{"result"')]
        if status or not results:
            raise UserError("\n".join([f"the {job} job failed:", *lines[-15:]]))
        return json.loads(results[-1])["result"]

    def step_ms(self, variant: Variant, steps: int, microbatches: int) -> float:
        """The median step of one run of `pretrain()`, by Megatron's own log."""
        flags = command.megatron_flags(steps, stages=1)
        flags.remove("--no-barrier-with-level-1-timing")  # Stock timers are measured as they come.
        flags += [] if self.cpu else GPU_MODEL.split()
        flags += ["--micro-batch-size", str(MICROBATCH_SIZE)]
        flags += ["--global-batch-size", str(MICROBATCH_SIZE * microbatches)]
        flags += f"--log-interval 1 --eval-iters 0 {variant.flags}".split()
        words = command.torchrun(flags, 1, self.cpu)
        run = launch(words, self.env, variant.on, self.scratch(), timeout_s=TIMEOUT_S)
        if run.status or len(run.log.step_ms) != steps:
            raise UserError("\n".join([f"pretrain() failed with {variant.flags}:", *run.tail]))
        recorded = any(
            features.RECORDING.name in witness.patches_in(rank, features.APPLIED) for rank in run.ranks
        )
        if recorded != variant.on:
            raise UserError(
                f"recording was {'on' if recorded else 'off'} in the wrong run: see {run.log_path}"
            )
        if "--use-pytorch-profiler" in flags:
            traces = self.folder / "torch_profile"
            if not any(traces.glob("*")):
                raise UserError(f"the profiler left no trace, so it did not run: see {run.log_path}")
            shutil.rmtree(traces)
        # In the last step the profiler exports its trace.
        return statistics.median(run.log.steady_step_ms[:-1])


def step_cost(bench: Bench, rounds: int, steps: int) -> None:
    table = variants(steps)
    microbatches = MICROBATCHES
    while (pilot_ms := bench.step_ms(table[BASELINE], steps, microbatches)) < LEAST_STEP_MS:
        microbatches = math.ceil(microbatches * 1.5 * LEAST_STEP_MS / pilot_ms)
        bench.say(f"steps of {pilot_ms:.1f} ms are too short; trying {microbatches} microbatches")
    times: dict[str, list[float]] = {name: [] for name in table}
    names = list(table)
    for number in range(rounds):
        # Rotated, so that a device which warms up or throttles does not always favour the same variant.
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            is_pilot = number == 0 and name == BASELINE
            times[name].append(pilot_ms if is_pilot else bench.step_ms(table[name], steps, microbatches))
            bench.say(f"round {number + 1} of {rounds}, {name}: {times[name][-1]:.1f} ms a step")
    bench.say(
        f"pretrain(), {microbatches} microbatches a step, {BASELINE}: {spread(times[BASELINE], 1, ' ms')}"
    )
    for name in names[1:]:
        ratios = [own_ms / base_ms for own_ms, base_ms in zip(times[name], times[BASELINE])]
        line = f"pretrain(), {name}: {spread(ratios, 4, 'x')}"
        if name == RECORDING:
            line += "; " + bench.judge(
                f"at most {MOST_STEP_RATIO}x", statistics.median(ratios) <= MOST_STEP_RATIO
            )
            if not bench.cpu and min(ratios) <= MOST_STEP_RATIO < max(ratios):
                line += ", but the rounds fall on both sides of it; raise --rounds"
        bench.say(line)


def event_truth(bench: Bench) -> None:
    if bench.cpu:
        rows = bench.device_job("events")
    else:
        rows = events.measure_in_child(bench.env, bench.scratch())["spans"]
    for row in rows:
        verdict = bench.judge(f"within {MOST_EVENT_ERROR:.0%}", abs(row["ratio"] - 1) <= MOST_EVENT_ERROR)
        bench.say(f"event timers, {events.describe(row)}; {verdict}", simulated=bench.cpu)


def starvation(bench: Bench, rounds: int) -> None:
    outcomes: dict[str, list[dict[str, Any]]] = {"off": [], "auto": []}
    for _ in range(rounds):
        for mode, runs in outcomes.items():
            runs.append(bench.device_job("starvation", MINDSPEED_PERF_CLEAN=mode, MINDSPEED_PERF_RECORD="0"))
    for mode, runs in outcomes.items():
        survived = sum(run["survived"] for run in runs)
        free_gib = [run["free_gib"] for run in runs]
        verdict = (
            bench.judge("fails", not survived)
            if mode == "off"
            else bench.judge("survives", survived == rounds)
        )
        bench.say(
            f"{runs[0]['wanted_gib']:g} GiB outside the allocator, cleaning {mode}: survived {survived} of "
            f"{rounds}, driver's free memory {spread(free_gib, 2, ' GiB')}; {verdict}",
            simulated=bench.cpu,
        )


def spread(values: Sequence[float], decimals: int, unit: str) -> str:
    median = f"{statistics.median(values):.{decimals}f}{unit}"
    if len(values) == 1:
        return f"{median} (one round)"
    return f"{median} ({min(values):.{decimals}f} to {max(values):.{decimals}f} over {len(values)} rounds)"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="exercise the logic without a GPU")
    parser.add_argument("--rounds", type=int, default=4, help="runs of each variant (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=30, help="steps in a run (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1 or options.steps < FEWEST_STEPS:
        parser.error(f"give --rounds 1 or more, and --steps {FEWEST_STEPS} or more")
    bench = Bench(options.cpu, Path(tempfile.mkdtemp(prefix="mindspeed-perf-accelerator-")).resolve())
    os.chdir(bench.folder)  # Megatron's profiler writes below the working directory.
    if not options.cpu:
        bench.hardware = "no GPU"
        try:
            bench.hardware = bench.device_job("name")
        except UserError as error:
            bench.say(f"{error}\nlogs are in {bench.folder}")
            return 2
    failed = False
    # A row that breaks must not cost the others, since time on a GPU may be hard to come by.
    for row in (
        lambda: event_truth(bench),
        lambda: starvation(bench, options.rounds),
        lambda: step_cost(bench, options.rounds, options.steps),
    ):
        try:
            row()
        except UserError as error:
            failed = True
            bench.say(f"not measured: {error}\nlogs are in {bench.folder}")
    if not failed:
        shutil.rmtree(bench.folder)
    return 2 if failed else int(bench.missed)


if __name__ == "__main__":
    sys.exit(main())
