"""The jobs of accelerator.py that hold the device, each in a process of its own.

They print each result as a line of JSON.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import json
import traceback
from typing import Any, Iterator

import device_checks
import torch
import trace_pause

import mindspeed_perf
from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.device import GIB
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.verify import events

OUTSIDE_BYTES = GIB
ACTIVATION_BYTES = GIB // 4
STEPS = 3
MATRIX_SIZE = 2048
CUDA_ERROR_OUT_OF_MEMORY = 2


class Gpu:
    def __init__(self) -> None:
        # Makes torch's context current in this thread, as the driver's calls need.
        torch.zeros(1, device="cuda")
        torch.cuda.synchronize()
        # The driver and not the runtime, whose file name changes with the toolkit.
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._driver.cuMemAlloc_v2.argtypes = [ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t]
        self._driver.cuMemFree_v2.argtypes = [ctypes.c_uint64]

    def allocate(self, nbytes: int) -> object:
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda")

    def fits_outside(self, nbytes: int) -> bool:
        address = ctypes.c_uint64()
        code = self._driver.cuMemAlloc_v2(ctypes.byref(address), nbytes)
        if code == CUDA_ERROR_OUT_OF_MEMORY:
            return False
        code = code or self._driver.cuMemFree_v2(address)
        if code:
            raise SystemExit(f"the CUDA driver returned error {code}, which is not a lack of memory")
        return True


class Simulated:
    def __init__(self, sim: Any) -> None:
        self._sim = sim
        sim.use_device()

    def allocate(self, nbytes: int) -> object:
        return self._sim.allocate(nbytes)

    def fits_outside(self, nbytes: int) -> bool:
        try:
            self._sim.allocate_outside(nbytes).free()
        except torch.distributed.DistBackendError:
            return False
        return True


def starvation(memory: Gpu | Simulated) -> dict[str, Any]:
    """Each step's activations fill the device and return to the cache. Then a library wants memory."""
    importlib.import_module("mindspeed_perf.patch")
    if not memory.fits_outside(2 * OUTSIDE_BYTES):
        raise SystemExit("the device is nearly full before the job starts; use an idle one")
    for _ in range(STEPS):
        with mindspeed_perf.record_step():
            activations = []
            while free_bytes() > 2 * ACTIVATION_BYTES:
                activations.append(memory.allocate(ACTIVATION_BYTES))
            activations.clear()
        free_gib = free_bytes() / GIB
        survived = memory.fits_outside(OUTSIDE_BYTES)
        if not survived:
            break
    return {"survived": survived, "free_gib": free_gib, "wanted_gib": OUTSIDE_BYTES / GIB}


def free_bytes() -> int:
    return device.current().driver_free_bytes() or 0


def checks(rig: Any) -> Iterator[dict[str, Any]]:
    for check in device_checks.CHECKS:
        error = None
        try:
            check(rig)
            assert POOL.guard.state != "failed", POOL.guard.reason
        except Exception:
            error = traceback.format_exc()
        yield {"check": check.__name__.replace("_", " "), "error": error}


def on_gpu(job: str) -> Iterator[Any]:
    if device.current().kind != "cuda":
        raise SystemExit("torch finds no CUDA GPU; to exercise the logic without one, pass --cpu")
    if job == "checks":
        yield {"hardware": device.current().name(0), "torch": torch.__version__}
        yield from checks(device_checks.RealRig())
    elif job == "events":
        matrix = torch.ones(MATRIX_SIZE, MATRIX_SIZE, device="cuda")
        product = torch.empty_like(matrix)
        yield from map(vars, events.measure(lambda: torch.mm(matrix, matrix, out=product)))
    elif job == "trace":
        yield trace_pause.measure()
    else:
        yield starvation(Gpu())


def on_simulated_device(job: str) -> Iterator[Any]:
    if job == "trace":  # The profiler knows only real devices, so this one runs on the CPU.
        yield trace_pause.measure()
        return
    sim = importlib.import_module("tests.support.simulated_device").SimulatedDevice("cuda")
    with sim.installed():
        memory = Simulated(sim)
        if job == "checks":
            yield from checks(device_checks.SimulatedRig(sim))
        elif job == "events":
            yield from map(vars, events.measure(lambda: sim.launch(0.3)))
        else:
            yield starvation(memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("checks", "events", "starvation", "trace"))
    parser.add_argument("--simulated", action="store_true")
    options = parser.parse_args()
    for result in (on_simulated_device if options.simulated else on_gpu)(options.job):
        print("\n" + json.dumps({"result": result}), flush=True)


if __name__ == "__main__":
    main()
