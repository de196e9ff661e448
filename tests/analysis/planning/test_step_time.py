"""Predicted step times, against the same synthetic job played again with the change."""

from dataclasses import replace

import numpy as np
import pytest

from mindspeed_perf.analysis.details.breakdown import LayerCost
from mindspeed_perf.analysis.planning.recorded_job import recorded_job
from mindspeed_perf.analysis.planning.time import TimeModel, TimeNote
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.schema.details import ModelPart
from mindspeed_perf.stacks.configuration.choices import (
    Overlap,
    Placement,
    Recomputation,
    RecomputeMethod,
    Refusal,
)
from tests.support.synthetic_job import (
    DataWait,
    HostWork,
    Job,
    SequenceImbalance,
    SlowLink,
    SlowRank,
    StageImbalance,
    restarted,
    step_times_ms,
    write_run,
)

JOB = Job(stages=4, dp=2, layers=32, steps=12)
PAIR = Job(stages=2, dp=2, layers=8, microbatches=4, steps=8, noise=0)
HEAVY_END = StageImbalance(-1, 1.4)
LIGHTER_END = {"layer_split": (8, 9, 9, 6)}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@pytest.fixture
def record(tmp_path):
    def recorded(*launches, **given):
        for job in launches:
            write_run(tmp_path, job)
        run = Run([tmp_path]).overview()
        return recorded_job(run, run.rows(), **given)

    return recorded


def predict(recorded, **changes):
    return TimeModel(recorded).step_ms([replace(recorded.configuration, **changes)])[0]


def predict_job(recorded, job):
    positions = job.stages * job.chunks
    return predict(
        recorded,
        placement=Placement(job.stages, job.layer_split or (job.layer_count // positions,) * positions),
        dp_size=job.dp,
        global_batch_size=job.dp * job.microbatches * recorded.configuration.micro_batch_size,
        overlaps=frozenset([Overlap.TRANSFERS] if job.overlap_p2p else []),
    )


def true_ms(job):
    return np.median(step_times_ms(job)[3:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "change"),
    [
        (JOB.but(fault=HEAVY_END, format=1), LIGHTER_END),
        (JOB.but(fault=StageImbalance(1, 1.4)), {"layer_split": (9, 6, 9, 8)}),
        (JOB.but(layer_split=(6, 9, 9, 8)), {"layer_split": None}),
        (JOB.but(transfer_ms=8), {"chunks": 2}),
        (JOB.but(transfer_ms=8), {"chunks": 4, "overlap_p2p": True}),
        (JOB.but(transfer_ms=3, chunks=2, overlap_p2p=True), {"overlap_p2p": False}),
        (JOB.but(fault=HostWork(200)), {"microbatches": 16}),
        (PAIR.but(tp=2, detail_every=4, loss_all_reduce=True), {"chunks": 2}),
        (
            JOB,
            {
                "stages": 2,
                "dp": 4,
                "microbatches": 4,
                "forward_ms": 40,
                "grad_sync_ms": 20,
                "optimizer_ms": 10,
            },
        ),
    ],
)
def test_the_prediction_is_near_the_rerun_and_its_range_holds_it(record, job, change):
    predicted, rerun_ms = predict_job(record(job), job.but(**change)), true_ms(job.but(**change))
    assert predicted.value == pytest.approx(rerun_ms, rel=0.015)
    assert predicted.low < rerun_ms < predicted.high


def test_a_small_true_gain_is_certain(record):
    job = JOB.but(microbatches=32)
    recorded = record(job)
    model = TimeModel(recorded)
    assert model.step_ms([recorded.configuration]) == [(model.measured_ms,) * 3]
    assert 0.96 < true_ms(job.but(chunks=2)) / model.measured_ms < 0.97
    assert predict_job(recorded, job.but(chunks=2)).high < model.measured_ms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ((SlowRank(3, 1.5), HEAVY_END), LIGHTER_END),
        (SlowRank(3, 1.5), {"layer_split": (9, 6, 9, 8)}),
        (SlowLink(rank=2, factor=30), {"chunks": 2}),
        (DataWait(wait_ms=15), {"chunks": 4, "overlap_p2p": True}),
        (SequenceImbalance(0.4), LIGHTER_END),
    ],
)
def test_a_fault_gives_no_certain_gain(record, fault, change):
    job = JOB.but(fault=fault)
    recorded = record(job)
    predicted = predict_job(recorded, job.but(**change))
    assert predicted.high >= max(TimeModel(recorded).measured_ms, true_ms(job.but(**change)))


def test_uneven_microbatches_take_away_part_of_the_gain_of_interleaving(record):
    job = JOB.but(dp=4, steps=30, fault=SequenceImbalance(0.3))
    gain = 1 - predict_job(record(job), job.but(chunks=2)).value / true_ms(job)
    assert gain == pytest.approx(1 - true_ms(job.but(chunks=2)) / true_ms(job), abs=0.025)
    assert gain < 1 - true_ms(job.healthy().but(chunks=2)) / true_ms(job.healthy()) - 0.02


def test_step_figures_alone_give_a_split_but_not_what_more_transfers_cost(record):
    job = JOB.but(fault=HEAVY_END, transfer_ms=6)
    recorded = record(job, graph=None)
    model = TimeModel(recorded)
    assert {TimeNote.EQUAL_LAYERS, TimeNote.NO_TRANSFER_TIMES} <= set(model.notes)
    assert predict_job(recorded, job.but(**LIGHTER_END)).high < model.measured_ms
    assert predict_job(recorded, job.but(chunks=4)).high > true_ms(job.but(chunks=4))


def test_a_run_is_refused_for_what_it_never_timed(record):
    recorded = record(PAIR.but(stages=1, dp=1))
    with pytest.raises(Refusal, match="timed no transfer"):
        predict(recorded, dp_size=2)
    recorded.run.table["forward_ms"][:] = np.nan
    with pytest.raises(Refusal, match="forwards and backwards of stage 0"):
        TimeModel(recorded)


def with_layers(recorded, forwards_ms, recomputed=0.0):
    """Dense layers and then MoE layers, as detail steps at half the ordinary speed would show them."""
    stages = dict(recorded.breakdown.stages)
    for stage, (part, own_ms) in enumerate(zip((ModelPart.MLP, ModelPart.MOE), forwards_ms)):
        layers = [
            LayerCost(part, 4 * stage + index + 1, 0, 2 * ms, 4 * ms, 2 * ms * recomputed, 0, 1, 1, None)
            for index, ms in enumerate(own_ms)
        ]
        stages[stage] = replace(stages[stage], layers=layers)
    return replace(recorded, breakdown=replace(recorded.breakdown, stages=stages))


def test_measured_layers_are_pooled_by_kind_and_brought_to_the_ordinary_pace(record):
    recorded = record(PAIR.but(detail_every=4, fault=StageImbalance(-1, 2)))
    recorded = with_layers(recorded, [(4.8, 5.2, 4.9, 5.1), (8, 8, 8, 16)])
    model = TimeModel(recorded)
    assert model.notes == []
    assert model.costs(recorded.configuration).forward_ms == pytest.approx([5] * 4 + [8, 8, 8, 16], rel=0.01)
    forward_ms, _ = model.position_ms(replace(recorded.configuration, placement=Placement(2, (5, 3))))
    assert forward_ms == pytest.approx([28, 32], rel=0.01)


def test_recomputation_costs_what_was_measured_or_else_one_forward(record):
    job = PAIR.but(detail_every=4, backward_ratio=2.8, arguments=FULL)
    measured = with_layers(record(job), [(5,) * 4] * 2, recomputed=0.8)
    one_layer = Recomputation(RecomputeMethod.BLOCK, 1)
    predicted = predict(measured, recomputation=one_layer)
    assert predicted.value == pytest.approx(true_ms(job.but(backward_ratio=2.2)), rel=0.005)
    guessed = predict(replace(measured, breakdown=None), recomputation=one_layer)
    assert guessed.value == pytest.approx(true_ms(job.but(backward_ratio=2.05)), rel=0.005)
    assert guessed.high - guessed.low > predicted.high - predicted.low


def test_one_micro_batch_size_gives_a_range_from_work_to_launches(record):
    predicted = predict(record(PAIR), micro_batch_size=1)
    work_bound, launch_bound = (true_ms(PAIR.but(microbatches=8, forward_ms=ms)) for ms in (10, 20))
    assert predicted.low < work_bound < predicted.value < launch_bound < predicted.high


def test_two_micro_batch_sizes_tell_the_time_of_a_third(record):
    def sized(size):
        arguments = {"micro_batch_size": size, "global_batch_size": 16}
        return {"microbatches": 8 // size, "forward_ms": 6 + 7 * size, "arguments": arguments}

    first = PAIR.but(**sized(4))
    recorded = record(first, restarted(first, **sized(2)))
    predicted, rerun_ms = predict(recorded, micro_batch_size=1), true_ms(PAIR.but(**sized(1)))
    assert TimeModel(recorded).knows_micro_batch_sizes
    assert 0.96 * rerun_ms < predicted.low < rerun_ms < predicted.high < 1.04 * rerun_ms


@pytest.mark.parametrize(("bucket", "least_ms", "most_ms"), [(None, 25, 40), (2 * 10**9, 0, 0)])
def test_the_gradient_overlap_hides_at_most_one_backward_and_nothing_of_a_single_bucket(
    record, bucket, least_ms, most_ms
):
    recorded = record(PAIR.but(stages=1, grad_sync_ms=100, arguments={"ddp_bucket_size": bucket}))
    hidden_ms = (
        TimeModel(recorded).measured_ms - predict(recorded, overlaps=frozenset([Overlap.GRADIENTS])).value
    )
    assert least_ms - 1e-6 <= hidden_ms <= most_ms + 1e-6


def test_a_job_that_overlaps_its_gradient_sync_is_slower_without(record):
    recorded = record(PAIR.but(stages=1, grad_sync_ms=100, arguments={"overlap_grad_reduce": True}))
    assert 25 < predict(recorded, overlaps=frozenset()).value - TimeModel(recorded).measured_ms <= 40


def test_overlapped_gathers_add_up_along_a_pipeline_without_interleaving(record):
    recorded = record(JOB.but(grad_sync_ms=100, arguments={"use_distributed_optimizer": True}))
    alone, both = (
        predict(recorded, overlaps=frozenset(each))
        for each in ([Overlap.GRADIENTS], [Overlap.GRADIENTS, Overlap.PARAMETERS])
    )
    assert both.value > alone.value + 50
