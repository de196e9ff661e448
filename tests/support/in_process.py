"""Real Megatron modules in the test process, and a training loop to put around them."""

import contextlib
import functools
import importlib
import itertools
import sys
import typing
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from mindspeed_perf.cpu_mode import missing_triton
from tests.support.launch import megatron_path


def import_megatron(version):
    sys.path.insert(0, str(megatron_path(version)))
    if not hasattr(typing, "override"):  # The newest wheels declare Python 3.12.
        typing.override = lambda function: function
    missing_triton.tolerate()
    core = importlib.import_module("megatron.core")
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("megatron.core.num_microbatches_calculator")
    core.release = tuple(int(part) for part in version.split(".")[:2])
    return core


@contextlib.contextmanager
def one_rank():
    """A process group of one, whose tensors stay on the CPU though a device is simulated."""
    zeros = torch.zeros

    def zeros_on_cpu(*args, device=None, **kwargs):
        return zeros(*args, **kwargs)

    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"), mock.patch.object(
        torch, "zeros", zeros_on_cpu
    ):
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


class Trainer:
    """Calls real Megatron timers in the order of Megatron's loop, with simulated kernels between them.

    It stands where `megatron.training` would, which cannot compute on a simulated device.
    """

    def __init__(self, sim, megatron, monkeypatch, level=0, microbatches=4, **arguments):
        self.sim = sim
        self.microbatches = microbatches
        self.in_forward = self.in_phase = lambda: None
        self.load_ms, self.losses, self.forward_keywords = 0, {}, {}
        self.batches = itertools.repeat({})
        self.args = SimpleNamespace(**{"curr_iteration": 0, "log_interval": 10, **arguments})
        self.module = ModuleType("megatron.training.training")
        self.module.train_step = functools.partial(type(self)._train_step, self)
        self.module.evaluate = lambda: self.in_phase()
        self.module.save_checkpoint = lambda: self.in_phase()
        monkeypatch.setitem(sys.modules, self.module.__name__, self.module)
        monkeypatch.setitem(
            sys.modules, "megatron.training.global_vars", SimpleNamespace(_GLOBAL_ARGS=self.args)
        )
        self.timers = megatron.timers.Timers(level, "minmax")
        self.timers("interval-time", log_level=0)

    def run(self, steps):
        for _ in range(steps):
            self.module.train_step(self._forward_step, self._loader(), [self])
            self.args.curr_iteration += 1

    @contextlib.contextmanager
    def timed(self, name, level):
        self.timers(name, log_level=level).start()
        yield
        self.timers(name).stop()

    def _loader(self):
        for batch in self.batches:
            self.sim.host_work(self.load_ms)
            yield batch

    def _forward_step(self, data_iterator, model, **keywords):
        with self.timed("batch-generator", 2):
            next(data_iterator)
            self.sim.host_work(0.1)
        self.in_forward()
        self.sim.launch(10)

    def _train_step(self, forward_step, data_iterator, model):
        with self.timed("forward-backward", 1):
            for _ in range(self.microbatches):
                with self.timed("forward-compute", 2):
                    forward_step(data_iterator, model[0], **self.forward_keywords)
                with self.timed("backward-compute", 2):
                    self.sim.launch(20)
        with self.timed("optimizer", 1):
            with self.timed("optimizer-clip-main-grad", 1):
                self.sim.wait_until(self.sim.busy_until_ms)  # Megatron reads the gradient norm here.
            self.sim.launch(5)
        return self.losses, 0
