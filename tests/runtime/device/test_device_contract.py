"""What the package assumes of a device. Runs on the simulated ones, and on a real one where present."""

import pytest

from benchmarks import device_checks
from mindspeed_perf.runtime import device
from tests.support.simulated_device import SimulatedDevice

SIMULATED = {"cuda": ("cuda", False), "npu": ("npu", False), "old npu": ("npu", True)}
each_check = pytest.mark.parametrize("check", device_checks.CHECKS, ids=lambda check: check.__name__)


@each_check
@pytest.mark.parametrize("model", SIMULATED)
def test_a_simulated_device(model, check):
    kind, old = SIMULATED[model]
    if old and check is device_checks.spans_skip_graph_capture:
        pytest.skip("this release cannot capture")
    with SimulatedDevice(kind, old=old).installed() as sim:
        check(device_checks.SimulatedRig(sim))


@each_check
def test_the_real_device(check):
    if device.current().kind == "cpu":
        pytest.skip("this machine has no GPU or NPU")
    check(device_checks.RealRig())


def test_the_stream_check_fails_when_spans_stay_on_the_default_stream():
    with SimulatedDevice("cuda").installed() as sim:
        rig = device_checks.SimulatedRig(sim)
        elsewhere = sim.new_stream(0)
        work = rig.work
        rig.work = lambda: (
            work() if sim.current_streams == sim.default_streams else sim.launch(100, elsewhere)
        )
        with pytest.raises(AssertionError, match=r"side stream: 0\.00 ms"):
            device_checks.spans_follow_stream_changes(rig)
