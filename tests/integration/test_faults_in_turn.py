"""One launch of real `pretrain()` on the simulated cluster, in which faults come and go one after another."""

import pytest

from tests.support.runs import report_json
from tests.support.simulated_cluster import Costs, HostPause, Jitter, Job, SlowDevice, SlowLink
from tests.support.simulated_cluster.layouts import TWO_STAGES
from tests.support.simulated_device import GIB

pytestmark = pytest.mark.slow

RANKS = [0, 1, 2, 3]
TURNS = {
    "job_slowdown": range(14, 22),
    "host_work": range(27, 33),
    "slow_link": range(38, 44),
    "memory_pressure": range(49, 55),
    "jitter": range(60, 74),
    "checkpoint": range(77, 90),
}
STEPS, LEAK_FROM = 89, 70
HOOK = f"""
    import torch

    device, held, save = rank.device, [], torch.save

    def slow_save(*args, **options):
        device.host_work(500)
        save(*args, **options)

    def on_entering(place):
        if place.phase == "after_step":
            train.get_args().save_interval = 4 if place.step in {TURNS["checkpoint"]} else 10**6
        if place.phase == "step" and place.rank == 0 and place.step >= {LEAK_FROM}:
            held.append(device.allocate({GIB}))
        if place.phase == "forward" and place.rank == 2 and place.step in {TURNS["memory_pressure"]}:
            # The cache is too full for each request, and its blocks are too small for it.
            device.allocate(20 * {GIB}).free()
            device.allocate(30 * {GIB}).free()
            device.allocate(31 * {GIB} + 2**25 * (2 * place.step + place.microbatch)).free()
            device.host_work(20)

    from mindspeed_perf.demo import train
    torch.save = slow_save
    rank.on_entering.append(on_entering)
"""
JOB = Job(
    4,
    f"{TWO_STAGES} --num-layers 2 --save ckpt --save-interval 1000000 --ckpt-format torch",
    steps=STEPS,
    costs=Costs(output_layer_us=2),
    hook=HOOK,
    timeout_s=600,
    faults=[
        SlowDevice(RANKS, 1.5, TURNS["job_slowdown"]),
        HostPause(1, 40, TURNS["host_work"], phase="after_step"),
        Jitter(steps=TURNS["jitter"]),
        SlowLink([1, 3], 40, "PIPELINE", TURNS["slow_link"]),
    ],
)


@pytest.fixture(scope="module")
def outcome(cluster):
    return cluster.run(JOB)


@pytest.fixture(scope="module")
def findings(outcome):
    return report_json(outcome.run)["findings"]


def the(findings, cause):
    (finding,) = (each for each in findings if each["cause"] == cause)
    return finding


def cost_in(outcome, steps):
    return 1 - len(steps) * outcome.total_ms([5]) / outcome.total_ms(steps)


@pytest.mark.parametrize(
    ("cause", "ranks"),
    [
        ("job_slowdown", []),
        ("host_work", [1]),
        ("slow_link", [1, 3]),
        ("memory_pressure", [2]),
        ("jitter", []),
    ],
)
def test_a_fault_that_ended_has_its_steps_ranks_and_cost(outcome, findings, cause, ranks):
    finding, steps = the(findings, cause), TURNS[cause]
    assert (finding["ranks"], finding["first_step"], finding["last_step"]) == (ranks, steps[0], steps[-1])
    assert finding["gain_fraction"] == pytest.approx(cost_in(outcome, steps), abs=0.05)


def test_what_continues_comes_first_and_nothing_else_is_named(outcome, findings):
    leak, saves = findings[:2]
    assert sorted(each["cause"] for each in findings) == sorted([*TURNS, "memory_leak", "bubble"])
    assert (leak["cause"], leak["ranks"], leak["last_step"]) == ("memory_leak", [0], None)
    assert (leak["figures"]["bytes_per_step"], leak["figures"]["full_step"]) == (GIB, LEAK_FROM + 79)
    assert (saves["cause"], saves["period_steps"], saves["last_step"]) == ("checkpoint", 4, None)
    assert saves["gain_fraction"] > 0.5
    assert the(findings, "memory_pressure")["figures"]["shortage"] == "fragmented"
