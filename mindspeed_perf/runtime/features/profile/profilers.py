"""torch's profiler and torch_npu's, behind one interface. Both record only the thread that starts them."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import os
import shutil
import sys
import threading
from typing import Any, Callable

from mindspeed_perf.runtime.device.base import Device

_IN_USE = "the job is running a profiler of its own"
_TEARDOWN = "TEARDOWN_CUPTI"
# Before this release, tearing CUPTI down crashes a job that has CUDA graphs.
_SAFE_TEARDOWN_CUDA = (12, 6)
_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")


class Profiler:
    """For one trace."""

    def __init__(self, folder: str, rank: int) -> None:
        self._folder, self._name = folder, f"rank-{rank:05d}"
        self._profile: Any = None
        self._pid = os.getpid()
        self._patches = contextlib.ExitStack()

    def refusal(self) -> str | None:
        """Why a trace would harm this job."""
        raise NotImplementedError

    def start(self, end_trace: Callable[[], None]) -> None:
        """`end_trace` is called before the job starts a profiler of its own, since two cannot run."""
        self._start()
        thread = threading.get_ident()

        def after_ending_the_trace(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def call(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == thread:
                    end_trace()
                return original(*args, **kwargs)

            return call

        for owner, name in self._entry_points():
            original = getattr(owner, name)
            setattr(owner, name, after_ending_the_trace(original))
            self._patches.callback(setattr, owner, name, original)

    def stop_and_write(self) -> None:
        self._patches.close()
        self._stop_and_write()

    def discard(self, at_exit: bool) -> None:
        """Never raises, and at exit never waits for the device, since the job may be ending with an error."""
        self._patches.close()
        with contextlib.suppress(Exception):
            if self._profile is not None:
                self._discard(at_exit)
        if os.getpid() == self._pid:  # A forked child that exits must leave its parent's trace alone.
            shutil.rmtree(self._folder, ignore_errors=True)

    def _entry_points(self) -> list[tuple[Any, str]]:
        """The methods through which a job starts a profiler."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _stop_and_write(self) -> None:
        raise NotImplementedError

    def _discard(self, at_exit: bool) -> None:
        raise NotImplementedError


class TorchProfiler(Profiler):
    def __init__(
        self, folder: str, rank: int, cuda_version: str | None, has_graphs: Callable[[], bool]
    ) -> None:
        """`cuda_version` is None for a trace of the host alone."""
        super().__init__(folder, rank)
        self._cuda_version, self._has_graphs = cuda_version, has_graphs
        self._torch: Any = importlib.import_module("torch")

    def refusal(self) -> str | None:
        autograd = self._torch.autograd
        # One that warms up, or runs on another thread, shows only as an object.
        objects = [one for one in _instances(autograd.profiler.profile) if one.enabled]
        if autograd._profiler_enabled() or any(one.entered and one.kineto_results is None for one in objects):
            return _IN_USE
        if self._cuda_version is None:
            return None
        if any(map(os.environ.get, _NSIGHT_VARIABLES)):
            return "the job runs under Nsight or another tool that uses CUPTI"
        if not self._can_tear_down() and os.environ.get(_TEARDOWN) != "0":
            return "with CUDA graphs before CUDA 12.6, a trace would crash the job or leave it slower"
        return None

    def _can_tear_down(self) -> bool:
        """Asked again at the end, since the job may capture its first graph during the trace."""
        if self._cuda_version is None:
            return False
        release = tuple(map(int, self._cuda_version.split(".")[:2]))
        return release >= _SAFE_TEARDOWN_CUDA or not self._has_graphs()

    def _entry_points(self) -> list[tuple[Any, str]]:
        profiler = self._torch.autograd.profiler
        return [(profiler.profile, "_prepare_trace"), (profiler.emit_nvtx, "__enter__")]

    def _start(self) -> None:
        kinds = self._torch.profiler.ProfilerActivity
        activities = [kinds.CPU] if self._cuda_version is None else [kinds.CPU, kinds.CUDA]
        self._profile = self._torch.profiler.profile(activities=activities, record_shapes=True)
        self._profile.start()

    def _stop_and_write(self) -> None:
        with contextlib.ExitStack() as undo:
            # CUPTI otherwise stays attached, and slows every later kernel launch.
            if self._can_tear_down() and _TEARDOWN not in os.environ:
                os.environ[_TEARDOWN] = "1"
                undo.callback(os.environ.pop, _TEARDOWN, None)
            self._profile.stop()
        profile, self._profile = self._profile, None
        profile.export_chrome_trace(os.path.join(self._folder, f"{self._name}.pt.trace.json"))

    def _discard(self, at_exit: bool) -> None:
        autograd = self._torch.autograd
        autograd._disable_profiler()  # What `stop` does, without its wait for the device.
        autograd.profiler._run_on_profiler_stop()


class NpuProfiler(Profiler):
    def __init__(self, folder: str, rank: int) -> None:
        super().__init__(folder, rank)
        self._module: Any = sys.modules["torch_npu"].profiler

    def refusal(self) -> str | None:
        if "analyse_flag" not in inspect.signature(self._module.tensorboard_trace_handler).parameters:
            return "this torch_npu would parse the trace inside the job, which can take many minutes"
        if os.environ.get("PROF_CONFIG_PATH"):
            return "PROF_CONFIG_PATH is set, so torch_npu takes such requests itself"
        # All of torch_npu's profilers share one output folder, so even one that is waiting counts.
        if any(not getattr(one, "stopped", False) for one in _instances(self._module.profile)):
            return _IN_USE
        return None

    def _entry_points(self) -> list[tuple[Any, str]]:
        return [(self._module.profile, "__init__")]

    def _start(self) -> None:
        profiler = self._module
        self._profile = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            on_trace_ready=profiler.tensorboard_trace_handler(self._folder, self._name, analyse_flag=False),
            record_shapes=True,
        )
        self._profile.start()

    def _stop_and_write(self) -> None:
        self._profile.stop()
        self._profile.stopped = True  # Old releases do not note that, and `refusal` looks for it.

    def _discard(self, at_exit: bool) -> None:
        if at_exit:
            self._profile.stopped = True  # Or its `__del__` stops it, which waits for the device.
        else:
            self._stop_and_write()


def profiler_for(device: Device, folder: str, rank: int, has_graphs: Callable[[], bool]) -> Profiler:
    if device.kind == "npu":
        return NpuProfiler(folder, rank)
    return TorchProfiler(folder, rank, device.toolkit().get("cuda"), has_graphs)


def _instances(kind: type) -> list[Any]:
    """It misses those that `gc.freeze()` has set aside."""
    return [one for one in gc.get_referrers(kind) if type(one) is kind]
