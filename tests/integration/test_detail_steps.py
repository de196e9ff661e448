"""Detail steps under real `pretrain()`, judged by the simulated cluster's truth."""

from collections import Counter
from dataclasses import replace

import pytest

from mindspeed_perf.schema.details import DetailKind
from tests.support.details import RecordedDetails
from tests.support.simulated_cluster import Job
from tests.support.simulated_cluster.layouts import EP2_MOE, INTERLEAVED, OVERLAPS, TP2

pytestmark = pytest.mark.slow

FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SELECTIVE = "--recompute-granularity selective --recompute-modules core_attn"
COLLECTIVES = (DetailKind.COLLECTIVE, DetailKind.COLLECTIVE_WAIT)
# The cost model's kernels, by the part that launches them.
PARTS = {"core_attention": "attention", "experts": "moe"}


def every_step(job, flags, megatron="0.17.1"):
    env = {"MINDSPEED_PERF_DETAIL_EVERY": 1}
    return replace(job, flags=f"{job.flags} {flags}", steps=3, megatron=megatron, env=env)


RECOMPUTING = {
    "interleaved with overlaps, full": every_step(INTERLEAVED, FULL),
    "interleaved with overlaps, selective, 0.21": every_step(INTERLEAVED, SELECTIVE, "0.21.0"),
    "MoE with overlaps, selective, 0.21": every_step(EP2_MOE, f"{OVERLAPS} {SELECTIVE} moe", "0.21.0"),
}


def recorded_work_ms(details):
    """By part, without the collectives inside it."""
    work = Counter()
    for row in details.rows:
        part, sign = row, 1
        while part["kind"] in COLLECTIVES and part["parent"] >= 0:
            part, sign = details.rows[part["parent"]], -1
        if part["kind"] == DetailKind.LAYER_RECOMPUTE:
            work["recompute"] += sign * row["device_ms"]
        elif part["kind"] in (DetailKind.LAYER_FORWARD, DetailKind.LAYER_BACKWARD):
            work[part["name"]] += sign * row["device_ms"]
    return work


def assert_parts_match_the_truth(outcome, step):
    for rank, truth in enumerate(outcome.truths):
        details, true_ms = RecordedDetails(outcome.run, step, rank), Counter()
        for one in (one for one in truth.passes if one.place.step == step):
            for kernel, ms in one.work_ms.items():
                true_ms[PARTS.get(kernel, kernel)] += ms
        assert "not_measured" not in details.line
        recorded_ms = recorded_work_ms(details)
        for part in {*recorded_ms, *true_ms}:
            assert recorded_ms[part] == pytest.approx(true_ms[part], rel=0.02, abs=0.1), part


@pytest.mark.parametrize("name", RECOMPUTING)
def test_recomputation_is_timed_apart_and_no_number_changes(cluster, name):
    job = RECOMPUTING[name]
    patched, plain = cluster.run(job), cluster.run(job.unpatched())
    assert "warning on rank" not in patched.output
    for truth, plain_truth in zip(patched.truths, plain.truths):
        numbers = [[(step.loss, step.grad_norm) for step in one.steps] for one in (truth, plain_truth)]
        assert numbers[0] == numbers[1] and len(set(numbers[0])) == job.steps
    assert_parts_match_the_truth(patched, step=3)


def test_a_recomputed_layer_shows_the_bytes_that_a_plain_forward_keeps(cluster):
    def second_layer_bytes(job, kind):
        rows = RecordedDetails(cluster.run(job).run, 3, rank=2).where(kind=kind, layer=2)
        return sum(max(0, row["bytes"]) for row in rows)

    kept = second_layer_bytes(INTERLEAVED, DetailKind.LAYER_FORWARD)
    full = RECOMPUTING["interleaved with overlaps, full"]
    assert second_layer_bytes(full, DetailKind.LAYER_RECOMPUTE) == pytest.approx(kept, rel=0.02)
    assert second_layer_bytes(full, DetailKind.LAYER_FORWARD) < kept / 10


@pytest.mark.parametrize(("job", "axis", "group"), [(TP2, "tp", "TENSOR"), (EP2_MOE, "ep", "EXPERT")])
def test_each_collective_is_recorded_with_its_bytes_and_exposed_time(cluster, job, axis, group):
    outcome = cluster.run(job)
    assert_parts_match_the_truth(outcome, step=3)
    for rank, truth in enumerate(outcome.truths):
        rows = RecordedDetails(outcome.run, 3, rank).rows
        rows = [row for row in rows if row["group"] and row["group"].axis == axis and row["span"] >= 0]
        true = [
            one
            for one in truth.communications
            if one.place.step == 3 and one.place.phase in ("forward", "backward")
            if one.group.startswith(group) and len(one.ranks) > 1
        ]
        calls = [row["bytes"] for row in rows if row["kind"] == DetailKind.COLLECTIVE]
        assert calls and calls == [one.nbytes for one in true]
        exposed_ms = sum(one.exposed_ms for one in true)
        assert sum(row["device_ms"] for row in rows) == pytest.approx(exposed_ms, rel=0.02)


def test_the_experts_of_all_ranks_get_every_token(cluster):
    run, tokens = cluster.run(EP2_MOE).run, Counter()
    for rank in range(2):
        for row in RecordedDetails(run, 3, rank).where(kind=DetailKind.EXPERTS):
            tokens[row["layer"], row["microbatch"]] += row["tokens"]
    two_microbatches = 2 * 2 * 32
    assert tokens == {(layer, microbatch): two_microbatches for layer in (1, 2) for microbatch in (0, 1)}


def test_mtp_is_a_part_of_its_own_and_the_parts_hold_the_parameters_and_activations(cluster):
    hook = """
def note_model(model):
    def forward(*args, real=model.forward, **options):
        before = rank._allocator.allocated_bytes
        output = real(*args, **options)
        rank.truth.notes["retained", model.training] = rank._allocator.allocated_bytes - before
        return output

    model.forward = forward
    final_norm = sum(one.numel() for one in model.decoder.final_layernorm.parameters())
    rank.truth.notes["parameters"] = sum(one.numel() for one in model.parameters()) - final_norm

rank.on_model.append(note_model)
"""
    flags = "--num-layers 1 --mtp-num-layers 1 --position-embedding-type rope --no-rope-fusion"
    outcome = cluster.run(Job(flags=flags, steps=3, hook=hook))
    details, notes = RecordedDetails(outcome.run, 3), outcome.truths[0].notes
    forward = details.where(kind=DetailKind.LAYER_FORWARD, microbatch=0)
    backward = details.where(kind=DetailKind.LAYER_BACKWARD, microbatch=0)
    parts = ["embedding", "attention", "mlp", "mtp", "output_layer"]
    assert [row["name"] for row in forward] == parts == [row["name"] for row in reversed(backward)]
    assert sum(row["parameters"] for row in forward) == notes["parameters"]
    assert sum(row["bytes"] for row in forward) == pytest.approx(notes["retained", True], rel=0.01)
