"""The generated schedules, against the synthetic job, which plays them with code of its own."""

import numpy as np
import pytest

from mindspeed_perf.analysis.simulation.generated import GeneratedStep, StepCosts, generated_step
from mindspeed_perf.analysis.simulation.schedules import Interleaved, schedule_for
from mindspeed_perf.schema.spans import SpanKind
from tests.support.synthetic_job import Job, StageImbalance, step_times_ms

EXACT = Job(
    steps=2, noise=0, gap_ms=0, data_ms=0, loss_ms=0, dp=2, transfer_ms=3, fault=StageImbalance(-1, 1.3)
)


def costs_of(job):
    forward = np.full((job.stages * job.chunks, 1), job.forward_ms / job.chunks)
    forward[-1] += 0.3 * job.forward_ms
    by_stage = np.ones((job.stages, 1))
    return StepCosts(
        forward,
        job.backward_ratio * forward,
        parameter_wait=0 * forward,
        transfer=job.transfer_ms * by_stage,
        lead_in=0 * by_stage,
        gradient_sync=job.grad_sync_ms * by_stage,
        embedding_sync=np.array([[job.embedding_sync_ms * (job.stages > 1)]]),
        optimizer=np.array([[job.optimizer_ms]]),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "chunks", "microbatches", "overlaps"),
    [
        (1, 1, 4, False),
        (4, 1, 2, False),
        (4, 1, 9, False),
        (2, 1, 150, False),
        (4, 2, 4, False),
        (4, 2, 4, True),
        (3, 3, 9, False),
        (3, 3, 9, True),
        (2, 4, 48, False),
        (2, 4, 48, True),
    ],
)
def test_a_generated_step_takes_as_long_as_a_played_one(stages, chunks, microbatches, overlaps):
    job = EXACT.but(stages=stages, chunks=chunks, microbatches=microbatches, overlap_p2p=overlaps)
    step = generated_step(schedule_for(stages, chunks), microbatches, overlaps)
    assert step.step_ms(costs_of(job), microbatches) == pytest.approx(step_times_ms(job)[-1], rel=1e-5)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_long_step_is_cut_and_extended_even_with_a_last_group_that_is_not_full(overlaps):
    schedule, costs = Interleaved(2, 4, microbatch_group=3), costs_of(EXACT.but(chunks=4))
    step = generated_step(schedule, 62, overlaps)
    assert step.microbatches < 40
    whole_ms = GeneratedStep(schedule, 62, overlaps).step_ms(costs, 62)
    assert step.step_ms(costs, 62) == pytest.approx(whole_ms, rel=1e-3)


def test_a_larger_group_stays_longer_in_each_chunk():
    schedule = Interleaved(2, 2, microbatch_group=3)
    forwards = [action[1:] for action in schedule.actions(0, 5) if action.kind is SpanKind.FORWARD]
    assert forwards == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (0, 4), (1, 3), (1, 4)]
