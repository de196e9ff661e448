"""Where the time went, on simulated jobs whose costs are known."""

import pytest

from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.cli import main
from tests.support.launch import ROOT
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import DataWait, GcPause, Job, SlowLink, SlowRank, true_cost, write_run

EVEN = Job(stages=4, dp=2, noise=0)


def fractions(*arguments):
    found = report_json(*arguments)["time_fractions"]
    assert list(found) == [part.value for part in Part]
    measured = [fraction for fraction in found.values() if fraction is not None]
    assert sum(measured) == pytest.approx(1, abs=1e-6) and min(measured) >= 0
    return found


def test_an_even_job_has_the_parts_of_its_cost_model(tmp_path):
    step_ms = write_run(tmp_path, EVEN).mean()
    found = {part: fraction * step_ms for part, fraction in fractions(tmp_path).items()}
    microbatch_ms = EVEN.forward_ms * (1 + EVEN.backward_ratio)
    expected = {
        "compute": EVEN.microbatches * microbatch_ms,
        "bubble": (EVEN.stages - 1) * microbatch_ms,
        "communication_dp": EVEN.grad_sync_ms,
        "optimizer": EVEN.optimizer_ms,
        **dict.fromkeys(("straggler_wait", "unexplained", "restarts", "communication_tp"), 0),
    }
    assert {part: found[part] for part in expected} == pytest.approx(expected, rel=0.01, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "part"),
    [
        (Job(stages=1, dp=4, fault=DataWait()), "data_wait"),
        (Job(dp=2, fault=SlowLink(0, 60)), "communication_pp"),
        (Job(dp=4, fault=SlowLink(0, 20, "dp")), "communication_dp"),
        (Job(dp=2, chunks=2, overlap_p2p=True, fault=GcPause()), "host_work"),
        (Job(stages=2, dp=16, fault=SlowRank(3)), "straggler_wait"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_waiting_counts_towards_what_is_waited_for(tmp_path, job, part):
    write_run(tmp_path, job)
    found = fractions(tmp_path)
    assert found[part] == pytest.approx(true_cost(job), abs=0.025) and found["unexplained"] < 0.02


def test_detail_steps_take_transfers_and_waits_out_of_compute(tmp_path):
    job = Job(stages=1, tp=2, noise=0, detail_every=5, collective_ms=0.5, fault=SlowRank(1))
    write_run(tmp_path / "seen", job)
    write_run(tmp_path / "hidden", job.but(not_measured={"tp": "tp_comm_overlap"}))
    seen, hidden = fractions(tmp_path / "seen"), fractions(tmp_path / "hidden")
    # The healthy rank waits for all that the fault costs, and it is half of the job.
    assert seen["straggler_wait"] == pytest.approx(true_cost(job) / 2, abs=0.02)
    assert seen["communication_tp"] > 0.05 and hidden["communication_tp"] is None
    parts = ("compute", "communication_tp", "straggler_wait")
    assert hidden["compute"] == pytest.approx(sum(seen[part] for part in parts), abs=0.01)
    assert "Not measured apart: TP transfers." in report_text(tmp_path / "hidden")


def test_a_wait_in_a_detail_step_alone_is_not_the_whole_jobs(tmp_path):
    job = Job(stages=1, tp=2, noise=0, detail_every=101, fault=SlowRank(1, 3, from_step=3, last_step=3))
    write_run(tmp_path / "stalled", job)
    write_run(tmp_path / "even", job.healthy())
    stalled, even = fractions(tmp_path / "stalled"), fractions(tmp_path / "even")
    assert stalled["straggler_wait"] < 0.02
    assert stalled["communication_tp"] / stalled["compute"] == pytest.approx(
        even["communication_tp"] / even["compute"], rel=0.05
    )


def test_a_wait_for_another_members_loader_counts_once(tmp_path):
    job = Job(stages=1, tp=2, noise=0, detail_every=5, fault=DataWait())
    write_run(tmp_path, job)
    found = fractions(tmp_path)
    assert found["data_wait"] == pytest.approx(true_cost(job), abs=0.01) and found["straggler_wait"] < 0.02


def test_without_spans_the_waiting_is_unexplained(tmp_path):
    write_run(tmp_path / "whole", EVEN)
    write_run(tmp_path / "bare", EVEN.but(steps_with_spans=0))
    whole, bare = fractions(tmp_path / "whole"), fractions(tmp_path / "bare")
    assert bare["bubble"] is bare["straggler_wait"] is bare["communication_pp"] is None
    for part in ("compute", "optimizer", "communication_dp"):
        assert bare[part] == pytest.approx(whole[part], abs=0.003)
    assert bare["unexplained"] == pytest.approx(whole["bubble"] + whole["communication_pp"], abs=0.01)


@pytest.fixture
def restarted(tmp_path):
    """Set-up takes 5 s and compiling 2 s. Steps 11 to 20 are abandoned, and it is down for 30 s."""
    first = Job(noise=0, warm_up_ms=2000)
    step_ms = write_run(tmp_path, first)
    edit_lines(tmp_path, "run", lambda line: line.update(process_start_s=first.start_s - 5))
    again_s = first.start_s + step_ms.sum() / 1e3 + 30
    write_run(tmp_path, first.but(start_s=again_s, first_step=11, steps=6, launch="20250615-160000.000-0000"))
    return tmp_path, step_ms[-1] / 1e3


def test_start_up_downtime_and_abandoned_steps_are_lost_time(restarted):
    folder, step_s = restarted
    startup_s, restarts_s, steps_s = 5 + 2, 10 * step_s + 30 + 2, 16 * step_s
    total_s = startup_s + restarts_s + steps_s
    found = fractions(folder)
    assert found["startup"] == pytest.approx(startup_s / total_s, abs=0.002)
    assert found["restarts"] == pytest.approx(restarts_s / total_s, abs=0.002)
    assert report_json(folder)["goodput_fraction"] == pytest.approx(steps_s / total_s, abs=0.002)


def test_a_window_limits_the_parts(restarted):
    folder, _ = restarted
    inside, across = fractions(folder, "--steps", "5:9"), fractions(folder, "--steps", "9:12")
    assert inside["startup"] == inside["restarts"] == across["startup"] == 0 and across["restarts"] > 0.9


def test_steps_without_a_record_are_unexplained(tmp_path):
    write_run(tmp_path, EVEN)
    edit_lines(tmp_path, "step", lambda line: not 10 < line["step"] <= 15)
    assert fractions(tmp_path)["unexplained"] == pytest.approx(5 / 20, abs=0.005)


@pytest.mark.slow
def test_a_long_run_counts_the_stalls_that_its_sample_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("mindspeed_perf.analysis.sources.run.MOST_LINES", 200)
    job = Job(stages=1, dp=2, noise=0)
    write_long_run(tmp_path, job, 2000)
    step_ms = report_json(tmp_path)["step_ms"]["median"]
    edit_lines(
        tmp_path, "step", lambda line: line.update({"step_ms": 501 * step_ms} if line["step"] == 777 else {})
    )
    assert fractions(tmp_path)["unexplained"] == pytest.approx(500 / 2500, abs=0.02)


@pytest.mark.slow
def test_an_export_and_format_1_get_what_their_data_allows(tmp_path):
    write_run(tmp_path / "run", EVEN.but(fault=SlowRank(3)))
    assert (
        main(["trace", str(tmp_path / "run"), "--format", "parquet", "-o", str(tmp_path / "t.parquet")]) == 0
    )
    run, export = fractions(tmp_path / "run"), fractions(tmp_path / "t.parquet")
    assert export["startup"] is export["checkpoint"] is None
    for part in ("compute", "bubble", "straggler_wait"):
        assert export[part] == pytest.approx(run[part], abs=0.01)
    assert fractions(ROOT / "tests" / "samples" / "format-1")["compute"] > 0


def test_the_stage_table_shows_no_waiting_as_the_optimizers_work(tmp_path):
    write_run(tmp_path, Job(stages=4, noise=0, tied_embeddings=False))
    assert max(stage["optimizer_ms"] for stage in report_json(tmp_path)["stages"]) > 50
    rows = [line.split() for line in report_text(tmp_path).splitlines() if "GiB of" in line]
    assert [row[5] for row in rows] == ["6.0"] * 4


def test_the_users_timers_appear_by_name(tmp_path):
    def add_timer(line):
        if line["step"] % 2:
            line["timers"] = {"[red]up\x1bload": {"count": 2, "host_ms": 100, "device_ms": None}}

    write_run(tmp_path, Job(steps=23))
    edit_lines(tmp_path, "step", add_timer, rank="00001")
    timer = {"name": "[red]up\x1bload", "rank": 1, "ranks": 1, "calls": 1, "host_ms": 50, "device_ms": None}
    assert report_json(tmp_path)["timers"] == [timer]
    assert r"[red]up\x1bload" in report_text(tmp_path)


def add_time_between_steps(folder, ms):
    def change(line):
        line.update(start_s=line["start_s"] + (line["step"] - 1) * ms / 1e3, step_ms=line["step_ms"] + ms)

    edit_lines(folder, "step", change)


def test_much_host_work_gets_no_all_clear(tmp_path):
    step_ms = write_run(tmp_path, EVEN).mean()
    assert "No fault stands out" in report_text(tmp_path)
    add_time_between_steps(tmp_path, step_ms)
    assert fractions(tmp_path)["host_work"] == pytest.approx(0.5, abs=0.01)
    assert report_json(tmp_path)["verdict"] == "degraded"


def test_an_untimed_optimizer_is_not_called_host_work(tmp_path):
    add_time_between_steps(tmp_path, write_run(tmp_path, EVEN).mean())
    edit_lines(tmp_path, "step", lambda line: line["device_ms"].update(optimizer=0))
    found = fractions(tmp_path)
    assert found["host_work"] is found["optimizer"] is None and found["unexplained"] > 0.5
