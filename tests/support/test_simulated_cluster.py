"""The simulated cluster itself, held to figures worked out by hand. These jobs run without the package."""

import math
import textwrap
from dataclasses import replace

import psutil
import pytest

from tests.support.simulated_cluster import (
    Costs,
    DeviceError,
    HostPause,
    HungKernel,
    Job,
    SlowDevice,
    SlowLink,
    layouts,
)
from tests.support.simulated_cluster.device import ERROR_TEXTS

pytestmark = pytest.mark.slow

ONE = Job(steps=3, flags="--num-layers 2", patched=False)
PP2 = layouts.PP2.unpatched()
TOKENS = 64
LAYER_MS = 3 * 0.05 + TOKENS * (40 + 10 + 75) / 1e3
EMBEDDING_MS = 0.05 + TOKENS * 2 / 1e3
OUTPUT_MS = 0.05 + TOKENS * 25 / 1e3
ACTIVATION_BYTES = TOKENS * 32 * 4


def notes_of(cluster, hook, **options):
    """Runs the hook alone, with no training after it."""
    prelude = "import torch; sim, notes = rank.device, rank.truth.notes"
    source = "\n".join([prelude, textwrap.dedent(hook), "raise SystemExit"])
    return [truth.notes for truth in cluster.run(Job(hook=source, patched=False, **options)).truths]


def test_one_rank_takes_as_long_as_its_kernels(cluster):
    (truth,) = cluster.run(ONE).truths
    forward_ms = EMBEDDING_MS + 2 * LAYER_MS + OUTPUT_MS
    for phase, ms in (("forward", forward_ms), ("backward", 2 * forward_ms)):
        passes = truth.passes_of(2, phase)
        assert [sum(one.work_ms.values()) for one in passes] == pytest.approx([ms] * 4)
        assert [one.end_ms - one.start_ms for one in passes] == pytest.approx([ms] * 4, abs=0.01)
    step = truth.steps[1]
    assert step.step_ms == pytest.approx(4 * 3 * forward_ms + step.optimizer_ms, abs=0.1)
    assert step.host_wait_ms > 0.99 * step.step_ms and step.optimizer_ms > 1


def test_a_pipeline_fills_and_drains(cluster):
    first, last = cluster.run(PP2).truths
    hop_ms = 0.02 + ACTIVATION_BYTES / 50_000
    sent, received = first.passes_of(2, "forward")[0], last.passes_of(2, "forward")[0]
    assert received.start_ms - sent.end_ms == pytest.approx(hop_ms)
    # The last stage is the busier one. It waits for one transfer after each microbatch.
    expected_ms = 3 * (EMBEDDING_MS + 2 * LAYER_MS) + 4 * 3 * (2 * LAYER_MS + OUTPUT_MS) + 5 * hop_ms
    assert first.passes_of(2, "backward")[-1].end_ms - sent.start_ms == pytest.approx(expected_ms, abs=0.1)


def test_real_delays_change_nothing(cluster):
    job = layouts.INTERLEAVED.unpatched()
    hook = """
        import random, time
        rank.on_entering.append(lambda place: time.sleep(random.SystemRandom().random() / 50))
    """
    assert cluster.run(replace(job, hook=hook)).truths == cluster.run(job).truths


def test_eight_ranks_with_recomputation_uneven_stages_and_a_checkpoint(cluster):
    flags = (
        f"{layouts.TWO_STAGES} --tensor-model-parallel-size 2 --decoder-first-pipeline-num-layers 3 "
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "
        "--use-distributed-optimizer --save saved --save-interval 2 --ckpt-format torch"
    )
    outcome = cluster.run(Job(8, flags, steps=2, patched=False))
    layer_ms = 3 * 0.05 + (LAYER_MS - 3 * 0.05) / 2
    repeated_ms = [truth.passes_of(2, "backward")[0].work_ms["recompute"] for truth in outcome.truths]
    assert repeated_ms == pytest.approx([3 * layer_ms] * 4 + [layer_ms] * 4)
    assert (outcome.run.parent / "saved/latest_checkpointed_iteration.txt").read_text() == "2"


def test_tensor_parallel_collectives_are_exposed_and_the_slow_member_waits_least(cluster):
    job = layouts.TP2.unpatched()
    healthy, slow = cluster.run(job), cluster.run(replace(job, faults=[SlowDevice([1], 2, steps=[3])]))
    # One all-reduce after the embedding and two in each layer; the loss has three of a number for each token.
    expected_ms = 5 * (0.02 + ACTIVATION_BYTES / 50_000) + 3 * (0.02 + TOKENS * 4 / 50_000)
    assert healthy.truths[0].passes_of(3, "forward")[1].exposed_ms == pytest.approx(expected_ms)
    work_ms = sum(sum(one.work_ms.values()) for one in healthy.truths[1].passes if one.place.step == 3)
    waits_ms = [truth.exposed_ms(3) for truth in slow.truths]
    assert waits_ms[0] - waits_ms[1] == pytest.approx(
        work_ms + healthy.truths[1].steps[2].optimizer_ms, abs=0.1
    )
    assert slow.truths[0].exposed_ms(3, "TENSOR_MODEL") > 0.95 * waits_ms[0]
    assert slow.cost_against(healthy, [2]) == 0 and slow.cost_against(healthy, [3]) > 0.4
    assert slow.losses == healthy.losses


def test_a_slow_link_and_a_host_pause_cost_what_they_should(cluster):
    faults = [SlowLink([0], 11, "PIPELINE", steps=[2]), HostPause(1, 500, steps=[3], microbatch=1)]
    faulty, healthy = cluster.run(replace(PP2, faults=faults)), cluster.run(PP2)
    hop_ms = 0.02 + ACTIVATION_BYTES / 50_000
    added_ms = [faulty.total_ms([step]) - healthy.total_ms([step]) for step in (1, 2, 3)]
    assert added_ms == pytest.approx([0, 5 * 10 * hop_ms, 500], abs=0.1)


def test_the_host_blocks_only_where_it_does_on_hardware(cluster):
    hook = """
        torch.distributed.init_process_group()
        there, here = torch.ones(2, device="cuda"), torch.ones(2)
        pinned = torch.empty(2, device="cpu", pin_memory=True)
        for source in [
            "(there * 2).sum().item()", "there.tolist()", "bool(there[0])", "float(there[0])", "there.cpu()",
            "here.cuda()", "torch.tensor([1], device=there.device)", "here.copy_(there)", "there[there > 0]",
            "torch.cuda.synchronize()", "torch.distributed.barrier()",
            "here.sum().item()", "here.cuda(non_blocking=True)", "there.to('cuda')", "there.cpu",
            "pinned.copy_(there, non_blocking=True).tolist()", "torch.distributed.all_reduce(there)",
            "torch.distributed.all_reduce(there, async_op=True).wait()",
        ]:
            sim.launch(100)
            before_ms = sim.host_ms
            eval(source)
            notes[source] = sim.host_ms - before_ms > 99
            torch.cuda.synchronize()
        notes["facts"] = (there + 1).is_cpu, pinned.is_cpu, sim.calls["read_before_copy"], there.tolist()
        before_ms = sim.host_ms
        for _ in range(5):
            rank.compute("mlp", 10)
        notes["full queue"] = round(sim.host_ms - before_ms)
    """
    for notes in notes_of(cluster, hook, ranks=2, costs=Costs(queued_kernels=3)):
        assert list(notes.values()) == [*[True] * 11, *[False] * 7, (False, True, 1, [4, 4]), 20], notes


def test_wrappers_and_hooks_see_the_collectives_and_the_kernels(cluster):
    hook = """
        import torch
        from torch.distributed import ProcessGroup, Work
        notes, now_ms = rank.truth.notes, rank.device.stream_position_ms
        notes.update(calls=0, exposed_ms=0, forward=[], backward=[])
        allreduce, wait = ProcessGroup.allreduce, Work.wait

        def counted(group, *args):
            before = group._get_sequence_number_for_group()
            work = allreduce(group, *args)
            notes["calls"] += group._get_sequence_number_for_group() - before
            return work

        def timed(work):
            before_ms = now_ms()
            wait(work)
            notes["exposed_ms"] += now_ms() - before_ms

        def after(module, inputs, outputs):
            notes["forward"][-1] += now_ms()
            if outputs[0].requires_grad:
                outputs[0].register_hook(lambda _: notes["backward"].append(-now_ms()))
                inputs[0].register_hook(end_backward)

        def end_backward(gradient):
            notes["backward"][-1] += now_ms()

        def watch(model):
            mlp = model.decoder.layers[0].mlp
            mlp.register_forward_pre_hook(lambda *_: notes["forward"].append(-now_ms()))
            mlp.register_forward_hook(after)

        ProcessGroup.allreduce, Work.wait = counted, timed
        rank.on_model.append(watch)
    """
    truth = cluster.run(replace(layouts.TP2, hook=hook, steps=2, patched=False)).truths[0]
    assert truth.notes["calls"] == sum(one.operation == "allreduce" for one in truth.communications) > 0
    assert truth.notes["exposed_ms"] == pytest.approx(sum(one.exposed_ms for one in truth.communications))
    kernel_ms, all_reduce_ms = 0.05 + TOKENS * 75 / 2e3, 0.02 + ACTIVATION_BYTES / 50_000
    assert truth.notes["forward"][:8] == pytest.approx([kernel_ms + all_reduce_ms] * 8)
    assert truth.notes["backward"] == pytest.approx([2 * kernel_ms + all_reduce_ms] * 8)


def test_memory_follows_the_live_device_storages(cluster):
    hook = """
        levels = notes["levels"] = []
        for source in [
            "a = torch.zeros(1024, device='cuda')", "host = torch.zeros(1024) + 1", "view = a[:8]",
            "b = (a + 1) * 2", "del a", "del view", "b.data = torch.empty(1, device=b.device)", "b = b.cpu()",
        ]:
            exec(source)
            levels.append(torch.cuda.memory_allocated())
        notes["peak"] = torch.cuda.max_memory_allocated()
    """
    assert notes_of(cluster, hook) == [
        {"levels": [4096, 4096, 4096, 8192, 8192, 4096, 512, 0], "peak": 12288}
    ]
    first, last = cluster.run(PP2).truths
    # The first stage holds two microbatches at once.
    assert first.peak_allocated_bytes > 1.2 * last.peak_allocated_bytes
    assert first.steps[-1].allocated_bytes == first.steps[-2].allocated_bytes < first.peak_allocated_bytes


def test_a_small_device_runs_out_of_memory_in_a_forward(cluster):
    with cluster.start(replace(ONE, flags="--micro-batch-size 8", memory_gib=4 / 1024)) as running:
        outcome = running.wait()
    assert outcome.statuses == [1] and "OutOfMemoryError: CUDA out of memory" in outcome.output
    assert [(one.place.phase, one.end_ms) for one in outcome.truths[0].passes] == [("forward", None)]


def test_the_host_of_a_hung_kernel_runs_on_and_no_process_outlives_the_test(cluster):
    with cluster.start(
        replace(PP2, faults=[HungKernel(1, step=2, phase="backward", microbatch=1)])
    ) as running:
        peer, culprit = running.wait_until_hung().truths
        processes = [psutil.Process(pid) for pid in running.pids()]
        assert all(process.is_running() for process in processes)
    assert not any(process.is_running() for process in processes)
    assert [one.end_ms == math.inf for one in culprit.passes_of(2, "backward")] == [False, True]
    assert {"send_backward_recv_forward", "synchronize"} <= set(culprit.blocked_in)
    assert {"send_forward_recv_backward", "synchronize"} <= set(peer.blocked_in)


def test_the_peer_of_a_hung_host_runs_past_collectives_to_its_next_read(cluster):
    job = replace(layouts.TP2, patched=False, faults=[HostPause(0, math.inf, steps=[2], microbatch=1)])
    with cluster.start(job) as running:
        culprit, peer = running.wait_until_hung().truths
    assert (culprit.blocked_at.step, culprit.blocked_at.phase, culprit.blocked_at.microbatch) == (
        2,
        "forward",
        1,
    )
    assert [one.end_ms == math.inf for one in peer.passes_of(2, "forward")][:2] == [False, True]
    assert peer.blocked_at.step == 2 and "block_on_stream" in peer.blocked_in


def test_ranks_that_disagree_about_a_collective_hang(cluster):
    hook = """
        import torch
        torch.distributed.init_process_group()
        groups = [torch.distributed.new_group() for _ in range(2)]
        torch.distributed.all_reduce(torch.ones(1, device="cuda"), group=groups[rank.number])
        torch.cuda.synchronize()
    """
    with cluster.start(Job(2, hook=hook, patched=False)) as running:
        assert all("synchronize" in truth.blocked_in for truth in running.wait_until_hung().truths)


@pytest.mark.parametrize(("device", "raised", "dropped"), [("cuda", [0, 1, 2], 0), ("npu", [0], 2)])
def test_a_device_error_is_sticky_on_cuda_and_raised_once_on_npu(cluster, device, raised, dropped):
    hook = """
        sim.fail_operator(None)
        for attempt in range(3):
            try:
                rank.compute("mlp", 10)
            except RuntimeError:
                notes.setdefault("raised", []).append(attempt)
        notes["dropped"] = sim.calls["dropped_kernel"]
    """
    assert notes_of(cluster, hook, device=device) == [{"raised": raised, "dropped": dropped}]


def test_a_device_error_ends_its_rank_and_then_the_others(cluster):
    with cluster.start(replace(PP2, device="npu", faults=[DeviceError(1, step=2)])) as running:
        outcome = running.wait()
    assert outcome.statuses[1] == 1 and outcome.statuses[0] != 0 and ERROR_TEXTS["npu"] in outcome.output
    assert len(outcome.truths[1].steps) == 2


def test_scattering_gradients_and_gathering_parameters_each_send_half_between_two_replicas(cluster):
    communications = cluster.run(layouts.INTERLEAVED.unpatched()).truths[0].communications
    for operation in ("scatter", "gather"):
        largest = max(
            (one for one in communications if operation in one.operation), key=lambda one: one.nbytes
        )
        assert largest.transfer_ms == pytest.approx(0.02 + largest.nbytes / 2 / 50_000)
