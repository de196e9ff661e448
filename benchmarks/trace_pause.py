"""The pause of a kernel trace, and whether steps are as quick afterwards. It runs on a GPU or on the CPU.

The step is many tiny kernels, since a CUPTI that stays attached slows each launch.
"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.features.profile.profilers import profiler_for

OPERATORS, TRACED_STEPS, TIMED_STEPS = 2000, 2, 21


def measure() -> dict[str, float]:
    found = device.current()
    tensor = torch.zeros(64, device=found.kind)

    def step_ms() -> float:
        began_s = time.perf_counter()
        for _ in range(OPERATORS):
            tensor.add_(1)
        found.synchronize()
        return (time.perf_counter() - began_s) * 1e3

    before_ms = statistics.median(step_ms() for _ in range(TIMED_STEPS))
    with tempfile.TemporaryDirectory() as folder:
        profiler, began_s = profiler_for(found, folder, 0, has_graphs=lambda: False), time.perf_counter()
        profiler.start(end_trace=profiler.stop_and_write)
        traced_ms = sum(step_ms() for _ in range(TRACED_STEPS))
        profiler.stop_and_write()
        pause_s = time.perf_counter() - began_s - traced_ms / 1e3
        (trace,) = Path(folder).iterdir()
        kinds = [event.get("cat") for event in json.loads(trace.read_text())["traceEvents"]]
    after_ms = statistics.median(step_ms() for _ in range(TIMED_STEPS))
    counts = {"operators": kinds.count("cpu_op"), "kernels": kinds.count("kernel")}
    return {"pause_s": pause_s, "after_over_before": after_ms / before_ms, **counts}
