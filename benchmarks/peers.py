"""Host cost of our timers beside Megatron's, DeepSpeed's and TraceML's, interleaved in one process.

Only torch's C calls are stubbed. Needs Megatron on PYTHONPATH.
A peer that cannot be imported is named and left out.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace
from typing import Any, Callable

import paired
import stubbed

import mindspeed_perf
from mindspeed_perf.runtime import device

SPANS_PER_STEP, STEPS_PER_ROUND = 200, 50
NAME = "forward-compute"
BARE = "stock pair, no synchronize"
#: Longer than the writer sleeps, so that each round pays for its own writing.
WRITER_WAIT_S = 0.6
MOST_WRITER_WAITS = 50
#: Runs one round and returns its cost in seconds.
Contestant = Callable[[], float]


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all threads, so that the writer counts, and other processes do not."""
    began = time.process_time()
    work()
    return time.process_time() - began


def pairs(timers: Any) -> None:
    for _ in range(SPANS_PER_STEP):
        timers(NAME, log_level=2).start()
        timers(NAME).stop()


def steps_of(step: Callable[[], object], between: Callable[[], object] = bool) -> Contestant:
    """`between` is not counted."""

    def one_round() -> float:
        total = 0.0
        for _ in range(STEPS_PER_ROUND):
            total += cpu_seconds(step)
            between()
        return total

    return one_round


def stock_timers(module: Any, synchronize: bool) -> Any:
    """From a second copy of Megatron's module, which the patch does not know."""
    spec = importlib.util.spec_from_file_location("stock_timers", module.__file__)
    assert spec is not None and spec.loader is not None
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    if not synchronize:
        vars(copy)["torch"] = SimpleNamespace(cuda=SimpleNamespace(synchronize=bool))
    return copy.Timers(2, "max")


def our_pairs(module: Any, count_read: bool) -> Contestant:
    def one_round() -> float:
        timers = module.Timers(2, "max")  # Anew, since `whole_life` applies the patch again.
        read = timers(NAME, log_level=2).elapsed
        if count_read:
            return steps_of(lambda: (pairs(timers), read()))()
        return steps_of(lambda: pairs(timers), between=read)()

    return one_round


def whole_life(module: Any) -> Contestant:
    """Recording starts and ends in each round, so that the others run without it."""

    def record(timers: Any, steps: int) -> None:
        for _ in range(steps):
            with mindspeed_perf.record_step():
                pairs(timers)

    def wait_for_writer() -> None:
        for _ in range(MOST_WRITER_WAITS):
            time.sleep(WRITER_WAIT_S)
            if mindspeed_perf.status()["recording"]["counters"].get("steps", 0) >= STEPS_PER_ROUND:
                return
        sys.exit(f"The steps did not reach the disk: {mindspeed_perf.status()}")

    def one_round() -> float:
        timers = module.Timers(0, "max")
        record(timers, 2)  # The newest steps are written later, so these make up for the round's last.
        cost_s = cpu_seconds(lambda: (record(timers, STEPS_PER_ROUND), wait_for_writer()))
        status = mindspeed_perf.status()
        assert "failed" not in {patch["state"] for patch in status.values()}, status
        mindspeed_perf.undo()
        importlib.reload(sys.modules["mindspeed_perf.patch"])
        return cost_s

    return one_round


def deepspeed() -> Contestant:
    timers = importlib.import_module("deepspeed.utils.timer").SynchronizedWallClockTimer()

    def step() -> None:  # Each start reads the interval before it, waiting for the device if need be.
        for _ in range(SPANS_PER_STEP):
            timers(NAME).start()
            timers(NAME).stop()

    return steps_of(step)


def traceml() -> Contestant:
    timed_region = importlib.import_module("traceml_ai.utils.timing").timed_region
    events = importlib.import_module("traceml_ai.instrumentation.step_events")

    def step() -> None:
        capture = events.begin_step_capture()
        for _ in range(SPANS_PER_STEP):
            with timed_region(NAME):
                pass
        events.complete_step_capture(capture, 1)
        resolved = [
            event.try_resolve() for batch in events.drain_step_time_batches() for event in batch.events
        ]
        assert len(resolved) == SPANS_PER_STEP

    return steps_of(step)


def import_seconds(module: str) -> Contestant:
    code = f"import time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return lambda: float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def show(costs: dict[str, list[float]], ours: str, theirs: str, target: float | None = None) -> None:
    ratio = paired.median_range([mine / other for mine, other in zip(costs[ours], costs[theirs])])
    verdict = "" if target is None else f"; target {target:g}x: {ratio.verdict(target)}"
    print(f"{ours + ' / ' + theirs:56} {ratio.show('.2f', 'x')}{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--real-device", action="store_true", help="use this machine's device instead of stubs"
    )
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    peers = {"DeepSpeed": deepspeed, "TraceML": traceml}
    stubbed.import_first("deepspeed.utils.timer", "traceml_ai.utils.timing")
    module = importlib.import_module("megatron.core.timers")
    stock, bare = stock_timers(module, synchronize=True), stock_timers(module, synchronize=False)
    if not options.real_device:
        stubbed.install()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MINDSPEED_PERF_DIR=folder)
        importlib.import_module("mindspeed_perf.patch")
        contestants = {
            "stock pair": steps_of(lambda: pairs(stock)),
            BARE: steps_of(lambda: pairs(bare)),
            "our pair": our_pairs(module, count_read=False),
            "our pair and read": our_pairs(module, count_read=True),
            "our record, read and write": whole_life(module),
        }
        for name, prepare in peers.items():
            try:
                contestants[name] = prepare()
            except ImportError as error:
                print(f"{name} is left out: {error}")
        gc.freeze()  # Or a full collection of torch's objects would land on whoever is running.
        costs = paired.interleave(contestants, options.rounds)
        states = {patch["state"] for patch in mindspeed_perf.status().values()}
        assert "failed" not in states, mindspeed_perf.status()
        mindspeed_perf.undo()

    print(f"Device: {device.current().kind if options.real_device else 'stubbed CUDA'}")
    for name, values in costs.items():
        print(
            f"{name:28} {statistics.median(values) / SPANS_PER_STEP / STEPS_PER_ROUND * 1e6:6.2f} us a span"
        )
    show(costs, "our pair", "stock pair")
    show(costs, "our record, read and write", "stock pair")
    show(costs, "our pair", BARE, None if options.real_device else 2)
    show(costs, "our record, read and write", BARE, None if options.real_device else 6)
    for name in peers:
        if name in costs:
            show(costs, "our pair and read", name, 1)
    imports = {f"import {name}": import_seconds(name) for name in ("mindspeed_perf.patch", "wrapt")}
    show(paired.interleave(imports, options.rounds), *imports, 1.5)


if __name__ == "__main__":
    main()
