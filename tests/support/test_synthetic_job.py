"""The generator of simulated jobs, which other tests take as the truth."""

import numpy as np
import pytest

from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.schema.spans import SpanKind
from tests.support import synthetic_job as synthetic
from tests.support.runs import lines, load_run
from tests.support.synthetic_job import Job, When, step_times_ms, true_cost, write_run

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


@pytest.mark.slow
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


@pytest.mark.slow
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


TIMED_FAULTS = [
    synthetic.SlowRank(rank=1),
    synthetic.SlowHost(),
    synthetic.SlowCompute(),
    synthetic.SlowOptimizer(),
    synthetic.SlowGradSync(),
    synthetic.SlowTransfers(),
    synthetic.SlowLink(factor=60),
    synthetic.StageImbalance(),
    synthetic.SequenceImbalance(),
    synthetic.ExpertImbalance(),
    synthetic.DataWait(),
    synthetic.GcPause(every_steps=1),
    synthetic.MemoryPressure(),
    synthetic.HostWork(),
    synthetic.Checkpoints(every_steps=2),
    synthetic.Jitter(0.3),
    synthetic.Jitter(0.3, per="operation"),
]


@pytest.mark.slow
@pytest.mark.parametrize("fault", TIMED_FAULTS, ids=lambda fault: type(fault).__name__)
def test_every_fault_starts_and_stops_and_leaves_the_others_alone(fault):
    fault, other = fault.but(when=When(5, 8)), synthetic.DataWait(wait_ms=2)
    job = Job(dp=2, ep=2, detail_every=100, layers=2, microbatches=4, steps=12, fault=(fault, other))
    assert true_cost(job, fault, last_step=4) == true_cost(job, fault, first_step=10) == 0
    assert true_cost(job, fault, 5, 8) > 0.05
    assert 0 < synthetic.latest_loss(job, steps=3) < 0.05


@pytest.mark.parametrize(
    ("when", "factors"),
    [
        (When(2, every=3), [1, 2, 1, 1, 2, 1]),
        (When(1, 5, every=4, on=2), [2, 2, 1, 1, 2, 1]),
        (When(2, ramp_steps=4), [1, 1.25, 1.5, 1.75, 2, 2]),
    ],
)
def test_a_fault_recurs_or_drifts(when, factors):
    job = IDEAL.but(steps=6, optimizer_ms=0, fault=synthetic.SlowCompute(2, when))
    assert step_times_ms(job) / step_times_ms(job.healthy()) == pytest.approx(factors)


def test_a_fault_strikes_in_its_share_of_the_steps():
    job = IDEAL.but(steps=1000, fault=synthetic.SlowCompute(2, When(share=0.3)))
    assert np.mean(step_times_ms(job) > step_times_ms(job.healthy())) == pytest.approx(0.3, abs=0.05)


def test_the_others_wait_for_a_ranks_host_work_in_the_next_step(tmp_path):
    work = synthetic.HostWork(200, ranks=(1,), timer="upload", when=When(2, 2))
    write_run(tmp_path, IDEAL.but(stages=1, dp=2, steps=4, fault=work))
    waiting, working = lines(tmp_path), lines(tmp_path, rank=1)
    assert [line["step_ms"] for line in working] == [486, 686, 486, 486]
    assert [line["step_ms"] for line in waiting] == [486, 486, 686, 486]
    assert (working[1]["train_ms"], waiting[2]["device_ms"]["grad_sync"]) == (486, 200)
    assert working[1]["timers"] == {"upload": {"count": 1, "host_ms": 200, "device_ms": 200}}


def test_checkpoints_and_evaluations_are_no_part_of_a_step(tmp_path):
    job = IDEAL.but(stages=1, steps=5, eval_every=4, eval_ms=500, fault=synthetic.Checkpoints(1000, 2))
    write_run(tmp_path, job)
    steps = lines(tmp_path)
    assert [line["step_ms"] for line in steps] == [486] * 5
    assert np.diff([line["start_s"] for line in steps]) == pytest.approx([0.486, 1.486, 0.486, 1.986])
    assert (steps[3]["device_ms"]["evaluate"], steps[3]["device_ms"]["checkpoint"]) == (500, 1000)
    assert [(save["step"], save["elapsed_ms"]) for save in lines(tmp_path, "checkpoint")] == [
        (2, 1000),
        (4, 1000),
    ]
    assert true_cost(job) == pytest.approx(2000 / (5 * 486 + 2500))


def test_the_batch_size_changes_within_a_launch(tmp_path):
    job = Job(tp=2, steps=8, microbatches=4, batch_changes=((5, 8),), detail_every=6)
    step_ms = write_run(tmp_path, job)
    assert step_ms[4:] == pytest.approx(step_times_ms(job.but(microbatches=8, batch_changes=()))[4:])
    assert [line["batch_size"] for line in lines(tmp_path)] == [8] * 4 + [16] * 4
    assert [line["step"] for line in lines(tmp_path) if "details" in line] == [3, 6]
    run = load_run([tmp_path])
    assert np.diff(run.table["start_s"], axis=0) * 1e3 == pytest.approx(run.table["step_ms"][:-1], abs=0.01)
    assert [len(load_timeline(run, row).messages.forward) for row in (3, 4)] == [16, 32]


def test_memory_leaks_on_the_device_and_on_the_host(tmp_path):
    leaks = synthetic.MemoryLeak(2**30, ranks=(1,), when=When(3)), synthetic.MemoryLeak(2**30, "host")
    write_run(tmp_path, Job(steps=4, fault=leaks))
    assert [line["memory"]["allocated_bytes"] / 2**30 for line in lines(tmp_path, rank=1)] == [20, 20, 21, 22]
    assert {line["memory"]["allocated_bytes"] / 2**30 for line in lines(tmp_path)} == {20}
    assert [round(line["host_rss_bytes"] / 2**30) for line in lines(tmp_path)] == [9, 10, 11, 12]


def test_a_restart_resumes_from_an_earlier_step_on_another_host(tmp_path):
    killed = Job(steps=6, state="running")
    write_run(tmp_path, killed)
    write_run(tmp_path, synthetic.restarted(killed, 4, downtime_s=30, steps=3, host_names={0: "spare"}))
    steps = lines(tmp_path)
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5, 6, 5, 6, 7]
    assert steps[6]["start_s"] - steps[5]["start_s"] == pytest.approx(
        30 + steps[5]["step_ms"] / 1e3, abs=0.02
    )
    assert [header["host"] for header in lines(tmp_path, "run")] == ["node-000", "spare"]
