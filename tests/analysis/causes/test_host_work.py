"""Time outside the schedule, on simulated jobs whose costs are known."""

import pytest

from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic.faults import HostWork, SlowRank, When
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, step_times_ms, true_cost, write_run

JOB = Job(stages=2, dp=2, steps=60)
EVERY_TENTH = When(first_step=10, every=10)


def faults(report):
    return [finding for finding in report["findings"] if finding["cause"] != "bubble"]


def only_fault(folder):
    report = report_json(folder)
    (finding,) = faults(report)
    assert finding["cause"] == "host_work"
    return report, finding


def stretch(folder, ms, keys=("step_ms",), rank="*", steps=range(1000)):
    def change(line):
        line.update({key: line[key] + ms for key in keys if line["step"] in steps})

    edit_lines(folder, "step", change, rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        JOB.but(fault=HostWork(200, (1,))),
        JOB.but(stages=1, dp=4, fault=HostWork(200, (3,))),
        JOB.but(tp=2, fault=HostWork(200, (5,))),
        JOB.but(chunks=2, overlap_p2p=True, fault=HostWork(100)),
    ],
    ids=["first stage", "no pipeline", "one of a TP group", "all ranks"],
)
def test_it_names_the_rank_that_works_and_not_those_that_wait(tmp_path, job):
    write_run(tmp_path, job)
    report, finding = only_fault(tmp_path)
    assert finding["ranks"] == list(job.fault.ranks or range(job.world_size))
    assert finding["gain_fraction"] == pytest.approx(true_cost(job), abs=0.015)
    assert (finding["last_step"], finding["pattern"], report["verdict"]) == (None, "throughout", "degraded")
    assert report["estimates_reliable"] and report["time_fractions"]["unexplained"] < 0.02


def test_work_that_the_pipelines_warm_up_hides_costs_nothing(tmp_path):
    job = JOB.but(stages=4, dp=1, fault=HostWork(50, (3,)))
    write_run(tmp_path, job)
    assert true_cost(job) < 0.001 and not faults(report_json(tmp_path))


@pytest.mark.parametrize("ranks", [None, (1,)])
@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.slow
def test_a_stall_every_ten_steps_is_explained_whatever_the_sample_holds(tmp_path, ranks, format):
    job = JOB.but(steps=205, format=format, fault=HostWork(2000, ranks, "upload", EVERY_TENTH))
    write_run(tmp_path, job)
    report, finding = only_fault(tmp_path)
    assert (finding["first_step"], finding["last_step"], finding["period_steps"]) == (10, None, 10)
    assert (finding["ranks"], finding["figures"]["timer"]) == (list(ranks or range(4)), "upload")
    assert finding["gain_fraction"] == pytest.approx(true_cost(job), abs=0.015)
    assert report["time_fractions"]["host_work"] == pytest.approx(true_cost(job), abs=0.015)
    assert report["replay_error"] < 0.01 and "unreliable" not in report_text(tmp_path)


@pytest.mark.parametrize("every", [30, 200])
@pytest.mark.slow
def test_a_long_run_has_the_stalls_that_its_sample_cannot_count(tmp_path, monkeypatch, every):
    job = JOB.but(stages=1, steps=20)
    stall_ms = every * step_times_ms(job).mean() / 4

    def stall(rank, line):
        line["step_ms"] += stall_ms * (line["step"] % every == 0)

    monkeypatch.setattr("mindspeed_perf.analysis.sources.run.MOST_LINES", 300)
    write_long_run(tmp_path, job, 3010, stall)
    report, finding = only_fault(tmp_path)
    assert finding["last_step"] is None and finding["gain_fraction"] == pytest.approx(0.2, abs=0.03)
    assert report["time_fractions"]["host_work"] == pytest.approx(0.2, abs=0.01)


def test_work_that_has_ended_is_listed_with_its_steps(tmp_path):
    job = JOB.but(fault=HostWork(300, (0,), when=When(21, 40)))
    step_ms = write_run(tmp_path, job)
    report, finding = only_fault(tmp_path)
    assert (finding["first_step"], finding["last_step"], report["verdict"]) == (21, 40, "healthy")
    cost = 1 - step_times_ms(job.healthy())[20:40].sum() / step_ms[20:40].sum()
    assert finding["gain_fraction"] == pytest.approx(cost, abs=0.025)


def test_a_rank_that_has_recovered_is_no_longer_named(tmp_path):
    write_run(
        tmp_path, JOB.but(fault=(HostWork(300, (0,), when=When(1, 30)), HostWork(300, (1,), when=When(31))))
    )
    assert only_fault(tmp_path)[1]["ranks"] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [("step_ms",), ("step_ms", "train_ms")])
@pytest.mark.parametrize("steps_with_spans", [None, 0])
def test_a_longer_step_line_is_enough(tmp_path, keys, steps_with_spans):
    step_ms = write_run(tmp_path, JOB.but(steps_with_spans=steps_with_spans)).mean()
    stretch(tmp_path, step_ms, keys, steps=range(31, 61))
    report, finding = only_fault(tmp_path)
    assert (finding["first_step"], finding["figures"]["between_steps"]) == (31, len(keys) == 1)
    assert finding["gain_fraction"] == (None if steps_with_spans == 0 else pytest.approx(0.5, abs=0.01))
    assert report["time_fractions"]["host_work"] == pytest.approx(1 / 3, abs=0.02)


def test_ranks_that_wait_in_a_barrier_without_a_span_are_not_named(tmp_path):
    write_run(tmp_path, JOB)
    stretch(tmp_path, 200, ("step_ms", "train_ms"))
    stretch(tmp_path, -200, ("train_ms",), rank="00002")
    assert only_fault(tmp_path)[1]["ranks"] == [2]


def test_only_a_timer_that_fits_the_work_is_named(tmp_path):
    def add_timers(**lengths_ms):
        timers = {name: {"count": 1, "host_ms": ms, "device_ms": ms} for name, ms in lengths_ms.items()}
        return lambda line: line.update(timers=timers)

    write_run(tmp_path, JOB.but(fault=HostWork(200)))
    edit_lines(tmp_path, "step", add_timers(whole_step=750, metrics=5))
    assert only_fault(tmp_path)[1]["figures"]["timer"] is None
    edit_lines(tmp_path, "step", add_timers(whole_step=750, upload=199), rank="00003")
    finding = only_fault(tmp_path)[1]
    assert (finding["ranks"], finding["figures"]["timer"]) == ([3], "upload")


def test_the_schedules_own_python_is_no_fault_in_cpu_mode(tmp_path):
    write_run(tmp_path, JOB.but(forward_ms=4, gap_ms=1, device={"kind": "cpu"}))
    report = report_json(tmp_path)
    assert report["time_fractions"]["host_work"] > 0.15 and report["time_fractions"]["unexplained"] < 0.05
    assert not faults(report)


def test_an_optimizer_without_a_timer_is_not_accused_but_a_change_is(tmp_path):
    write_run(tmp_path, JOB.but(optimizer_ms=200))
    edit_lines(tmp_path, "step", lambda line: line["device_ms"].update(optimizer=0))
    assert not faults(report_json(tmp_path))
    stretch(tmp_path, 500, steps=range(31, 61))
    assert only_fault(tmp_path)[1]["first_step"] == 31


def test_waiting_for_a_slow_rank_is_no_host_work(tmp_path):
    write_run(tmp_path, JOB.but(fault=SlowRank(1, 2)))
    assert [finding["cause"] for finding in faults(report_json(tmp_path))] == ["slow_rank"]
