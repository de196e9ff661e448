"""Trains while, on rank 1, each of our hook points raises in turn. The patch is revived after each."""

import functools
import gc
import inspect
import os
import sys
import types

import mindspeed_perf
from mindspeed_perf.runtime import guard, hooks, session
from mindspeed_perf.runtime.device import Device
from mindspeed_perf.runtime.recording import figures, heartbeat
from tests.jobs import pretrain_job

# Guarded by a try of their own, and not through Guard.attempt.
OTHER_POINTS = (
    (hooks.Hook, "install"),
    (figures.Encoder, "encode"),
    (heartbeat.Heartbeat, "read"),
)
injected = []
armed = True


def failing_once(action, owner=""):
    code = inspect.unwrap(action).__code__
    name = f"{owner}{os.path.basename(code.co_filename)}:{code.co_firstlineno}:{code.co_name}"

    @functools.wraps(action)
    def call(*args, **kwargs):
        global armed
        if armed and name not in injected:
            armed = False
            injected.append(name)
            sys.stdout.write(f"\ninjected {name}\n")
            raise ZeroDivisionError(name)
        return action(*args, **kwargs)

    return call


def sabotage():
    attempt = guard.Guard.attempt
    guard.Guard.attempt = lambda self, action, *args: attempt(self, failing_once(action), *args)
    for owner, name in OTHER_POINTS:
        setattr(owner, name, failing_once(getattr(owner, name)))
    Device.ranges = lambda self: types.SimpleNamespace(range_start=range_start, range_end=range_end)


def range_start(name):
    return 1


def range_end(marker):
    pass


def reviving(training_log):
    def log(*args, **kwargs):
        global armed
        gc.collect(0)
        session.current().signals.job_resumed.emit()  # As after loading a checkpoint.
        mindspeed_perf.build_num_microbatches_calculator(pretrain_job.train.get_args())
        if not armed:
            armed = True
            mindspeed_perf.undo()
            session.apply()
            # Megatron makes these again, and they then speak to the new session.
            timers = pretrain_job.train.get_timers()._timers
            for name in [name for name in timers if pretrain_job.train.get_timers()._log_levels[name]]:
                del timers[name]
        return training_log(*args, **kwargs)

    return log


if __name__ == "__main__":
    if os.environ["RANK"] == "1":
        sabotage()
        training = pretrain_job.train.megatron_training
        training.training_log = reviving(training.training_log)
    pretrain_job.main()
