"""The few places where tests reach inside the training side."""

import sys
from types import SimpleNamespace

from mindspeed_perf.runtime import device, hooks, session
from mindspeed_perf.runtime.features.recording import Recording
from mindspeed_perf.runtime.timing.pool import POOL


def step_recording():
    session.current().steps()
    return session.current().feature(Recording).steps


def recorder():
    return step_recording().recorder


def forget_the_device():
    """After a simulated device has been installed."""
    guard = POOL.guard
    device.forget()
    POOL.forget()
    POOL.guard = guard


def hide_libraries_from_hooks():
    """A hook looks for aliases in every module, and pytest has loaded thousands that no job does.

    That search was half of an in-process test's time. Modules that load later are searched.
    """
    searched = ("sys.", "builtins.", "torch.", "megatron.", "mindspeed_perf.", "tests.")
    readers = ("mindspeed_perf.analysis", "mindspeed_perf.report", "tests.analysis", "tests.report")
    hidden = {name for name in sys.modules if name.startswith(readers) or not f"{name}.".startswith(searched)}

    def visible():
        return {name: module for name, module in sys.modules.copy().items() if name not in hidden}

    hooks.sys = SimpleNamespace(modules=SimpleNamespace(get=sys.modules.get, copy=visible))
