"""`demo`: train a small GPT under torchrun, and show the parts of the log that matter."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterator

from mindspeed_perf.cli import reading, report, watch
from mindspeed_perf.demo import command, faults, text
from mindspeed_perf.demo.progress import Progress
from mindspeed_perf.report.plural import counted
from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.features.calculator import ML_VERSION
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.stacks import releases
from mindspeed_perf.verify import processes

_DEFAULT_STEPS = 100
_FEWEST_WATCHED_STEPS = 40
_GET_MEGATRON = (
    "run `pip install --no-deps --ignore-requires-python --only-binary=:all: --target DIR "
    "megatron-core==0.17.1` and put DIR first on PYTHONPATH"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FILE", help="the text to train on (default: Python's reference)")
    parser.add_argument(
        "--steps",
        metavar="N",
        type=int,
        help=f"training steps (default: {_DEFAULT_STEPS}, or fewer with --plant)",
    )
    parser.add_argument(
        "--plant",
        metavar="CAUSE",
        choices=faults.FAULTS,
        help="plant a fault for the report to find, in CPU mode: %(choices)s",
    )
    parser.add_argument("--watch", action="store_true", help="show the live view of `watch` while it trains")


def execute(options: argparse.Namespace) -> int:
    if options.steps is None:
        options.steps = faults.FAULTS[options.plant].steps if options.plant else _DEFAULT_STEPS
        if options.watch:
            options.steps = max(options.steps, _FEWEST_WATCHED_STEPS)
    if options.steps < 1:
        raise UserError(f"cannot train for {options.steps} steps: give --steps 1 or more")
    if options.watch:
        reading.require_report_extra()
    size = sum(map(len, text.split(options.text, command.SEQUENCE_LENGTH)))
    version = _usable_megatron()
    with tempfile.TemporaryDirectory(prefix="mindspeed-perf-demo-") as checkpoint_folder:
        words, job = _planted_job(options, checkpoint_folder) if options.plant else _healthy_job(options)
        source = options.text or "the Python reference"
        return _train(words, f"{size:,} bytes of {source}: Megatron {version}, {job}", options.watch)


def _train(words: list[str], description: str, is_watched: bool) -> int:
    descriptor, log = tempfile.mkstemp(prefix="mindspeed-perf-demo-", suffix=".log")
    os.close(descriptor)
    print(f"Training a byte-level GPT on {description}.\nFull log: {log}", flush=True)
    progress, environment = Progress(shows_steps=not is_watched), command.environment()
    with _watching(environment) if is_watched else contextlib.nullcontext():
        status = processes.run(words, environment, Path(log), progress.show)
    if status:
        verdict = f"mindspeed-perf: training failed; the full log is {log}"
        print(*progress.log.tail, "", verdict, sep="\n", file=sys.stderr)
        return 1
    print("\n".join(progress.summary()))
    if progress.run_directory is not None:
        _show_report(progress.run_directory)
    return 0


@contextlib.contextmanager
def _watching(environment: dict[str, str]) -> Iterator[None]:
    """Names the run directory in `environment`, and follows it until one pass after the job's end."""
    if not environment.get("MINDSPEED_PERF_DIR"):
        name = f"demo-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        environment["MINDSPEED_PERF_DIR"] = os.path.abspath(os.path.join("mindspeed_perf_runs", name))
    parser = argparse.ArgumentParser()
    watch.add_arguments(parser)
    options = parser.parse_args(["--", os.path.expanduser(environment["MINDSPEED_PERF_DIR"])])
    job_ended = threading.Event()
    saw_the_end = False

    def wait(seconds: float) -> bool:
        nonlocal saw_the_end
        was_last_pass, saw_the_end = saw_the_end, job_ended.wait(seconds)
        return was_last_pass

    # Signals go to the main thread, which must be free to end the job.
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(watch.follow, options, wait)
        try:
            yield
        finally:
            job_ended.set()
        following.result()


def _healthy_job(options: argparse.Namespace) -> tuple[list[str], str]:
    """The command, and its description."""
    accelerator = device.current()
    cpu = accelerator.kind == "cpu"
    stages = 2 if cpu else min(accelerator.count(), 2)
    words = command.torchrun(command.megatron_flags(options.steps, stages, options.text), stages, cpu)
    return words, f"{counted(stages, 'pipeline stage')} on {accelerator.kind}"


def _planted_job(options: argparse.Namespace, checkpoint_folder: str) -> tuple[list[str], str]:
    """Always in CPU mode: it takes two ranks, and its sleeps stand for computing only on the host."""
    fault = faults.FAULTS[options.plant]
    flags = command.megatron_flags(options.steps, fault.stages, options.text)
    flags += faults.flags(options.plant, options.steps, checkpoint_folder)
    words = command.torchrun(flags, faults.PROCESSES, cpu=True, script=faults.PLANTS_SCRIPT)
    layout = "pipeline stages" if fault.stages > 1 else "data-parallel ranks"
    return words, f"{faults.PROCESSES} {layout} on cpu.\nPlanted: {fault.description}"


def _show_report(folder: str) -> None:
    print()
    if missing := reading.missing_libraries():
        print(
            f"To read the run, pip install {' '.join(missing)}, "
            f"then: mindspeed-perf report {shlex.quote(folder)}"
        )
        return
    page = os.path.join(folder, "report.html")
    parser = argparse.ArgumentParser()
    report.add_arguments(parser)
    report.execute(parser.parse_args([folder, "--html", page]))
    print(f"The same as a page, with a timeline: {page}")


def _usable_megatron() -> str:
    found = releases.installed()
    if found is None:
        raise UserError(f"the demo needs Megatron, and none is installed: {_GET_MEGATRON}")
    # train.py is written against the model and loss interfaces of the releases that have this module.
    if not found.has_module("megatron.training.argument_utils"):
        raise UserError(
            f"the demo needs pretrain() from Megatron 0.17.1 or later, not {found.version}: {_GET_MEGATRON}"
        )
    releases.check_ml_version(ML_VERSION.read(), found)
    return found.version
