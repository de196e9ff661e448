"""The package on an asynchronous device under real `pretrain()`, judged by the simulated cluster's truth."""

from dataclasses import replace

import pytest

from mindspeed_perf.analysis.simulation.schedules import Interleaved, NoPipeline, OneForwardOneBackward
from mindspeed_perf.schema.spans import SpanKind
from tests.support.runs import lines, report_json, spans_of, timeline
from tests.support.simulated_cluster import DeviceError, Job, SlowDevice
from tests.support.simulated_cluster.device import ERROR_TEXTS
from tests.support.simulated_cluster.layouts import EP2_MOE, INTERLEAVED, PP2_DP2, TP2

pytestmark = pytest.mark.slow

LAYOUTS = {"PP 2 x DP 2": PP2_DP2, "interleaved with overlaps": INTERLEAVED, "TP 2": TP2, "EP 2": EP2_MOE}
JOBS = {
    f"{name}, {device}": replace(job, device=device)
    for name, job in LAYOUTS.items()
    for device in ("cuda", "npu")
}
JOBS["interleaved with overlaps, Megatron 0.21"] = replace(INTERLEAVED, megatron="0.21.0")
WAITING_CALLS = ("synchronize", "stream_synchronize", "event_synchronize", "blocking_read", "empty_cache")


@pytest.fixture(params=["cuda", "npu"])
def device(request):
    return request.param


@pytest.mark.parametrize("name", JOBS)
def test_the_patch_changes_no_loss_adds_no_wait_and_records_the_devices_times(cluster, name):
    patched, plain = cluster.run(JOBS[name]), cluster.run(JOBS[name].unpatched())
    assert "warning on rank" not in patched.output and not plain.run.exists()
    assert patched.losses == plain.losses and len(set(plain.losses.values())) == plain.job.steps
    assert {
        line["step"]: line["loss"] for line in lines(patched.run, rank=plain.job.ranks - 1)
    } == plain.losses
    for rank, (truth, plain_truth) in enumerate(zip(patched.truths, plain.truths)):
        assert_no_added_wait(patched.job, truth, plain_truth)
        assert_passes_recorded(patched.run, rank, truth)
        assert (
            lines(patched.run, rank=rank)[-1]["memory"]["allocated_bytes"] == truth.steps[-1].allocated_bytes
        )


def assert_no_added_wait(job, truth, plain_truth):
    assert truth.calls["read_before_copy"] == 0
    for step, plain in zip(truth.steps, plain_truth.steps):
        assert step.grad_norm == plain.grad_norm
        assert step.calls["collective"] <= plain.calls["collective"]
        # Megatron's own timer synchronises at every log line, where ours waits for one event.
        assert sum(step.calls[call] for call in WAITING_CALLS) <= sum(
            plain.calls[call] for call in WAITING_CALLS
        )
        # Each of our events passes through the NPU's launch thread. On CUDA they are free here.
        allowed_ms = 1e-6 + (job.device == "npu") * step.calls["event_record"] * job.costs.npu_launch_ms
        assert step.host_wait_ms + step.drain_ms <= plain.host_wait_ms + plain.drain_ms + allowed_ms
        assert step.step_ms <= min(plain.step_ms + allowed_ms, 1.005 * plain.step_ms)


def assert_passes_recorded(run, rank, truth):
    for step in truth.steps:
        recorded = timeline(run, step.number)
        for phase, kind in (("forward", SpanKind.FORWARD), ("backward", SpanKind.BACKWARD)):
            spans, passes = spans_of(recorded, kind, rank), truth.passes_of(step.number, phase)
            places = [(one.place.chunk, one.place.microbatch) for one in passes]
            assert places and spans[["chunk", "microbatch"]].tolist() == places
            modelled_ms = [sum(one.work_ms.values()) + one.exposed_ms for one in passes]
            assert spans["device_ms"].tolist() == pytest.approx(modelled_ms, rel=0.01)


@pytest.mark.parametrize(
    ("job", "schedule"),
    [(PP2_DP2, OneForwardOneBackward(2)), (INTERLEAVED, Interleaved(2, 2)), (TP2, NoPipeline(1))],
)
def test_a_schedules_actions_are_in_megatrons_order(cluster, job, schedule):
    for rank, truth in enumerate(cluster.run(job).truths):
        ran = [one.place for one in truth.passes if one.place.step == 1]
        actions = schedule.actions(rank * schedule.stages // job.ranks, len(ran) // (2 * schedule.chunks))
        assert [(kind.key, chunk, microbatch) for kind, chunk, microbatch in actions] == [
            (place.phase, place.chunk, place.microbatch) for place in ran
        ]


@pytest.mark.parametrize(
    ("job", "rank", "factor"), [(PP2_DP2, 1, 1.5), (INTERLEAVED, 2, 1.3)], ids=["plain", "interleaved"]
)
def test_a_slow_device_is_reported_within_two_points_of_its_true_cost(cluster, device, job, rank, factor):
    job = replace(job, device=device, faults=[SlowDevice([rank], factor)])
    slow, healthy = cluster.run(job), cluster.run(job.healthy())
    first = report_json(slow.run)["findings"][0]
    assert (first["cause"], first["ranks"]) == ("slow_rank", [rank])
    assert slow.cost_against(healthy) > 0.1
    assert first["gain_fraction"] == pytest.approx(slow.cost_against(healthy), abs=0.02)
    assert "slow_rank" not in [finding["cause"] for finding in report_json(healthy.run)["findings"]]


@pytest.mark.parametrize("call", ["event_record", "elapsed_time"])
def test_a_device_error_that_surfaces_in_our_call_ends_the_job(cluster, device, call):
    """Megatron makes neither call in this job."""
    with cluster.start(Job(device=device, steps=4, faults=[DeviceError(0, step=2, call=call)])) as running:
        outcome = running.wait()
    assert outcome.statuses == [1] and f"RuntimeError: {ERROR_TEXTS[device]}" in outcome.output
    assert outcome.truths[0].calls["dropped_kernel"] == 0 and "training goes on" not in outcome.output
    assert report_json(outcome.run)["health"]["state"] == "failed"
