"""The generator of simulated jobs, which other tests take as the truth."""

import numpy as np
import pytest

from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.schema.spans import SpanKind
from tests.support import synthetic_job as synthetic
from tests.support.runs import load_run
from tests.support.synthetic_job import Job, step_times_ms, true_cost, write_run

IDEAL = Job(
    steps=2, noise=0, transfer_ms=0, data_ms=0, loss_ms=0, grad_sync_ms=0, embedding_sync_ms=0, gap_ms=0
)
SCHEDULES = {
    "none": Job(stages=1, dp=2, tp=2),
    "1f1b": Job(stages=4, dp=2, tp=2, loss_all_reduce=True),
    "interleaved": Job(stages=4, dp=2, chunks=2),
    "overlapped": Job(stages=4, dp=2, chunks=3, overlap_p2p=True),
    "all in warm-up": Job(stages=4, chunks=2, microbatches=4, overlap_p2p=True),
}


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 8])
def test_an_ideal_step_takes_what_the_textbook_says(stages):
    jobs = [IDEAL.but(stages=stages, microbatches=count) for count in (1, 3, 16)]
    if stages > 1:
        jobs += [
            IDEAL.but(stages=stages, microbatches=stages * rounds, chunks=chunks, overlap_p2p=overlap)
            for rounds in (1, 2, 3)
            for chunks in (2, 3)
            for overlap in (False, True)
        ]
    for job in jobs:
        slots = job.microbatches + (stages - 1) / job.chunks
        assert step_times_ms(job) == pytest.approx(slots * 3 * job.forward_ms + job.optimizer_ms), job


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_files_hold_the_true_times_and_every_message_arrives(tmp_path, name):
    job = SCHEDULES[name].but(steps=4)
    step_ms = write_run(tmp_path, job)
    run = load_run([tmp_path])
    assert (len(run.ranks), run.notes) == (job.world_size, [])
    assert np.median(run.table["step_ms"], axis=1) == pytest.approx(step_ms, abs=1e-3)
    assert np.diff(run.table["start_s"], axis=0) * 1e3 == pytest.approx(run.table["step_ms"][:-1], abs=0.01)

    timeline = load_timeline(run, 2)
    messages = timeline.messages
    hops = job.stages * job.chunks - 1
    assert len(messages.forward) == 2 * hops * job.microbatches * job.dp * job.tp
    flights_ms = timeline.end_ms[messages.recv_done] - timeline.start_ms[messages.send_posted]
    assert (flights_ms > 0.8 * job.transfer_ms).all()
    backwards = timeline.spans[(timeline.column == 0) & (timeline.spans["kind"] == SpanKind.BACKWARD)]
    assert backwards["device_ms"].sum() == pytest.approx(run.table["backward_ms"][2, 0], abs=0.01)


@pytest.mark.parametrize(
    "fault",
    [
        synthetic.SlowRank(rank=5),
        synthetic.StageImbalance(),
        synthetic.SequenceImbalance(),
        synthetic.DataWait(ranks=(0,)),
        synthetic.GcPause(),
        synthetic.SlowLink(rank=2, factor=50),
        synthetic.SlowLink(rank=2, group="dp"),
        synthetic.MemoryPressure(),
    ],
    ids=repr,
)
def test_each_fault_costs_time(fault):
    for name in ("1f1b", "overlapped"):
        assert true_cost(SCHEDULES[name].but(fault=fault)) > 0.05


def test_the_healthy_twin_meets_the_same_noise():
    job = Job(dp=2, fault=synthetic.SlowRank(rank=1, from_step=11))
    slow_ms, healthy_ms = step_times_ms(job), step_times_ms(job.healthy())
    assert (slow_ms[:10] == healthy_ms[:10]).all()
    assert (slow_ms[10:] > 1.3 * healthy_ms[10:]).all()
    assert true_cost(job.but(fault=synthetic.GcPause(pause_ms=1, every_steps=1e9))) == 0
    assert (step_times_ms(job.healthy().but(seed=1)) != healthy_ms).all()


def test_a_slow_rank_stretches_the_spans_of_the_ranks_coupled_to_it(tmp_path):
    job = Job(dp=2, tp=2, steps=2, loss_all_reduce=True, fault=synthetic.SlowRank(rank=4, factor=2))
    write_run(tmp_path, job)
    table = load_run([tmp_path]).table
    even_ms = job.microbatches * job.forward_ms
    assert np.flatnonzero(table["backward_ms"][1] > 3 * even_ms).tolist() == [4, 5]
    assert np.flatnonzero(table["forward_ms"][1] > 1.5 * even_ms).tolist() == [4, 5, 6, 7]
