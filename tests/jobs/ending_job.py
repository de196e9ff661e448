"""A loop of marked steps with no torch, so that it starts at once. Tests add how it hangs or ends."""

import ctypes
import importlib
import os
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import mindspeed_perf as perf

torch = sys.modules["torch"] = ModuleType("torch")
torch.__version__, torch.cuda = "2.1.0", SimpleNamespace(is_available=bool)
torch.npu = SimpleNamespace(is_available=bool)
torch.distributed = SimpleNamespace(is_available=bool, is_initialized=bool)
importlib.import_module("mindspeed_perf.patch")


def set_up():
    """Recording begins here, as it does when Megatron's ranks have met."""
    from tests.support import internals

    internals.step_recording()._start()
    wait_for_file("*.heartbeat.json")


def train(steps=3, inside=lambda: None):
    for _ in range(steps):
        with perf.record_step():
            inside()
    wait_for_file("*.heartbeat.json")


def wait_for_file(pattern, text=""):
    folder = Path(os.environ["MINDSPEED_PERF_DIR"])
    while not any(text in path.read_text() for path in folder.rglob(pattern)):
        time.sleep(0.01)


def block_in_native_code(holding_the_lock, seconds=600):
    print("blocking")
    (ctypes.PyDLL if holding_the_lock else ctypes.CDLL)(None).sleep(seconds)
