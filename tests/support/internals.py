"""The few places where tests reach inside the training side."""

from mindspeed_perf.runtime import device, session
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
