import contextlib
import gc
import os
import sys

import pytest

import mindspeed_perf
from mindspeed_perf.runtime import session
from tests.support.internals import forget_the_device, hide_libraries_from_hooks

# What needs torch is imported by its fixture, so that the tests which read runs start quickly.


def pytest_addoption(parser):
    parser.addoption("--megatron", default="0.17.1", help="the megatron-core wheel for in-process tests")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("MINDSPEED_PERF") or name in (
            "ML_VERSION",
            "VIRTUAL_VRAM_SIZE",
            "RANK",
            "WORLD_SIZE",
        ):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    # No time passes on a simulated device while we poll.
    monkeypatch.setattr("mindspeed_perf.runtime.recording.recorder._EXIT_WAIT_S", 0)
    yield
    session.renew()


@pytest.fixture(scope="session")
def megatron(request):
    """Real `megatron.core`, imported into the test process."""
    from tests.support import in_process

    core = in_process.import_megatron(request.config.getoption("--megatron"))
    gc.freeze()  # Keeps the full collections that tests trigger quick.
    hide_libraries_from_hooks()
    return core


@pytest.fixture
def patch(megatron, monkeypatch):
    """Call it, with any settings, to do what `import mindspeed_perf.patch` does."""

    def apply(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        session.apply()

    yield apply
    calculators = sys.modules.get("megatron.core.num_microbatches_calculator")
    if calculators is not None:
        calculators._GLOBAL_NUM_MICROBATCHES_CALCULATOR = None


@pytest.fixture(params=["cuda", "npu"])
def make_sim(request, monkeypatch):
    """Installs a simulated device of each kind in turn. The NPU answers as CUDA too, as under MindSpeed."""
    from tests.support.simulated_device import SimulatedDevice

    installations = []

    def make(**options):
        if request.param == "npu":
            options.setdefault("transfer_to_npu", True)
        sim = SimulatedDevice(request.param, **options)
        installations.append(sim.installed())
        installations[-1].__enter__()
        forget_the_device()
        sim.use_device()
        return sim

    yield make
    mindspeed_perf.undo()
    monkeypatch.undo()  # First, or it would put simulated functions back into torch.
    while installations:
        installations.pop().__exit__(None, None, None)


@pytest.fixture
def sim(make_sim):
    return make_sim()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Runs real `pretrain()` on simulated devices: see docs/simulated-cluster.md."""
    from tests.support.simulated_cluster import Cluster

    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as running:
        yield running
