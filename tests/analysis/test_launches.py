"""Jobs that were restarted: with other settings or hosts, or from an earlier checkpoint."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.cli import main
from tests.support.run_edits import edit_lines
from tests.support.runs import load_run, report_json, report_text
from tests.support.synthetic_job import (
    Checkpoints,
    Job,
    SlowHost,
    SlowRank,
    StageImbalance,
    When,
    restarted,
    write_run,
)

JOB = Job(stages=2, dp=4, ranks_per_host=2, microbatches=4, steps=30, state="running")


def write_two(first=JOB, **changes):
    """Returns the true step times of each launch, without its warm-up."""
    return write_run("run", first)[3:], write_run("run", restarted(first, **changes))[3:]


def steps_by_configuration(table):
    return [table.steps[rows[[0, -1]]].tolist() for rows in table.configurations(table.rows())]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"host_names": {3: "spare"}},
        {"device": {"name": "Another"}},
        {"versions": {"torch": "2.8.0"}},
        {"arguments": {"overlap_grad_reduce": True}},
        {"arguments": {"save_interval": 500}},
        {"arguments": {"moe_router_load_balancing_type": "aux_loss"}},
        {"settings": {"MINDSPEED_PERF_GC": "auto"}},
        {"chunks": 2, "layers": 8},
    ],
    ids=str,
)
def test_what_can_affect_speed_begins_a_configuration(changes):
    write_two(JOB.but(steps=10), **changes)
    assert steps_by_configuration(load_run(["run"])) == [[4, 10], [14, 20]]


def test_what_cannot_affect_speed_does_not():
    arguments = {"train_iters": 9, "seed": 7, "lr": 0.1, "load": "/a", "master_port": 1, "exit_interval": 5}
    changes = {"settings": {"MINDSPEED_PERF_DISK_MB": "1"}, "versions": {"mindspeed_perf": "9", "nccl": "2"}}
    write_two(JOB.but(steps=10), arguments=arguments, **changes)
    assert steps_by_configuration(load_run(["run"])) == [[4, 20]]
    report = report_json("run")
    assert (report["configuration_changes"], report["analysed_steps"]["first"]) == ([], 4)


def test_each_configuration_has_its_own_hosts_arguments_and_missing_ranks():
    write_two(host_names={3: "spare"}, layer_split=(5, 3))
    for path in Path("run/rank-00002").iterdir():
        if not path.name.startswith(JOB.launch):
            path.unlink()
    table = load_run(["run"])
    old, new = map(table.as_configured, table.configurations(table.rows()))
    assert (old.ranks[-1].host, new.ranks[-1].host) == ("node-003", "spare")
    assert [view.header.arguments.get("decoder_last_pipeline_num_layers") for view in (old, new)] == [None, 3]
    assert (old.missing_ranks, new.missing_ranks) == ([], [2])
    assert new.table["step_ms"][:, 2].tolist() == table.table["step_ms"][:, 3].tolist()


@pytest.mark.slow
def test_the_figures_describe_the_job_since_its_slow_host_was_replaced():
    before_ms, after_ms = write_two(JOB.but(fault=SlowHost(3, 1.5)), fault=None, host_names={3: "spare"})
    report = report_json("run")
    assert report["step_ms"]["p95"] == pytest.approx(after_ms.mean(), rel=0.03)
    assert report["samples_per_second"] == pytest.approx(32e3 / after_ms.mean(), rel=0.01)
    assert (report["steps"], report["analysed_steps"]["first"]) == (60, 34)
    (change,) = report["configuration_changes"]
    assert (change["step"], change["steps_before"], change["steps_after"]) == (31, [4, 30], [34, 60])
    assert (change["hosts_removed"], change["hosts_added"]) == (["node-003"], ["spare"])
    assert (change["moved_ranks"], change["settings"]) == ([6, 7], [])
    step_ms = change["step_ms"]
    assert (step_ms["a"], step_ms["b"]) == pytest.approx((before_ms.mean(), after_ms.mean()), rel=0.01)
    assert step_ms["exceeds_noise"] and change["samples_per_second"]["change_fraction"] > 0.3

    text = " ".join(report_text("run", "--html", "page.html").split())
    for shown in (text, Path("page.html").read_text()):
        assert "Change at step 31" in shown and "host node-003 replaced by host spare. Step time" in shown
        assert f"({step_ms['change_fraction']:+.1%}, beyond noise)" in shown


def test_a_replaced_host_is_named_as_ended_and_the_new_one_is_not_accused():
    write_two(JOB.but(fault=SlowHost(3, 1.5)), fault=None, host_names={3: "spare"})
    report = report_json("run")
    (found,) = [finding for finding in report["findings"] if finding["cause"] != "bubble"]
    assert (found["cause"], found["hosts"], found["last_step"]) == ("slow_rank", ["node-003"], 30)
    assert report["verdict"] == "healthy" and report["time_fractions"]["unexplained"] < 0.01


@pytest.mark.slow
def test_a_job_that_took_the_advised_split_gets_no_further_advice():
    job = Job(stages=4, dp=2, steps=30, layers=32, fault=StageImbalance(factor=1.5), state="running")
    write_run("run", job)
    advice = report_json("run")["findings"][0]["advice"]
    assert "--decoder-first-pipeline-num-layers 9 --decoder-last-pipeline-num-layers 5" in advice
    write_run("run", restarted(job, layer_split=(9, 9, 9, 5)))
    report = report_json("run")
    ends = {finding["cause"]: finding["last_step"] for finding in report["findings"]}
    assert ends == {"bubble": None, "stage_imbalance": 30} and report["verdict"] == "healthy"
    assert report["configuration_changes"][0]["step_ms"]["change_fraction"] < -0.1


def test_a_change_that_gains_nothing_is_within_noise():
    write_two(arguments={"num_workers": 8})
    text = " ".join(report_text("run").split())
    assert "--num-workers 2 -> 8. Step time" in text and "within noise" in text and "beyond" not in text


def test_a_trial_from_the_same_checkpoint_shows_its_gain():
    before_ms, after_ms = write_two(JOB.but(fault=StageImbalance(1, 1.5)), resume_after=0, layer_split=(5, 3))
    (change,) = report_json("run")["configuration_changes"]
    gained = after_ms.mean() / before_ms.mean() - 1
    assert gained < -0.05 and change["step_ms"]["change_fraction"] == pytest.approx(gained, abs=0.01)


@pytest.mark.slow
def test_compare_takes_the_latest_configuration(capsys):
    _, after_ms = write_two(forward_ms=10, arguments={"use_flash_attn": True})
    assert main(["compare", "run", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step_ms"]["a"] == pytest.approx(after_ms.mean(), rel=0.01)


@pytest.mark.slow
def test_abandoned_steps_are_lost_time_and_can_still_be_seen():
    write_two(JOB.but(steps=60, fault=SlowRank(5, 2, when=When(31))), resume_after=20, steps=20, fault=None)
    report = report_json("run")
    assert [finding["cause"] for finding in report["findings"]] in ([], ["bubble"])
    assert (report["steps"], report["analysed_steps"]["last"], report["job"]["redone_steps"]) == (60, 40, 20)

    abandoned = report_json("run", "--steps", "45:60")
    assert (abandoned["findings"][0]["ranks"], abandoned["analysed_steps"]["count"]) == ([5], 16)
    assert "These steps were abandoned" in abandoned["notes"][0] and abandoned["goodput_fraction"] == 0
    assert report_json("run", "--steps", "30:60")["analysed_steps"]["last"] == 40

    assert main(["trace", "run", "-o", "all.parquet"]) == 0
    assert set(pq.read_table("all.parquet")["step"].to_pylist()) >= set(range(41, 61))


def test_a_window_reaches_a_launch_with_other_parallel_sizes():
    before_ms, _ = write_two(JOB.but(fault=SlowRank(5, 2)), fault=None, dp=2)
    now = report_json("run")
    assert now["ranks"] == 4 and "use --steps 1:30" in now["notes"][0]
    assert now["configuration_changes"][0]["hosts_removed"] == ["node-002", "node-003"]

    then = report_json("run", "--steps", "1:30")
    assert (then["ranks"], then["layout"]["dp"], then["findings"][0]["ranks"]) == (8, 4, [5])
    assert then["step_ms"]["median"] == pytest.approx(before_ms.mean(), rel=0.02)
    assert then["time_fractions"]["unexplained"] < 0.02 and not then["notes"] + then["configuration_changes"]
    assert main(["trace", "run", "-o", "then.json", "--steps", "5:6"]) == 0


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """Steps 1 to 30, and after a restart 21 to 50."""
    folder = tmp_path_factory.mktemp("eventful")
    first = JOB.but(dp=1, fault=Checkpoints(1000, every_steps=10), eval_every=15, eval_ms=2000)
    write_run(folder, first)
    write_run(folder, restarted(first, resume_after=20))
    for path in folder.glob(f"*/{first.launch}.steps.jsonl"):
        with path.open("a") as file:
            file.write(json.dumps({"type": "stall", "step": 12, "quiet_s": 130}) + "\n")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "launches", "redone", "checkpoints", "evaluations", "stalls", "reaches_the_end"),
    [
        (":", 2, 10, 6, 4, 1, True),
        ("1:20", 1, 0, 2, 1, 1, False),
        ("13:25", 2, 5, 1, 1, 0, False),
        ("21:", 1, 0, 3, 2, 0, True),
        ("41:44", 1, 0, 0, 0, 0, False),
    ],
)
def test_a_window_limits_the_jobs_history(
    eventful, window, launches, redone, checkpoints, evaluations, stalls, reaches_the_end
):
    report = report_json(eventful, "--steps", window)
    job, fractions = report["job"], report["time_fractions"]
    assert (job["launches"], job["redone_steps"], job["checkpoints"]) == (launches, redone, checkpoints)
    assert (job["evaluation_s"], len(job["stalls"])) == (pytest.approx(2 * evaluations, abs=0.3), stalls)
    assert (job["downtime_s"] > 0) == (fractions["restarts"] > 0) == (launches > 1)
    assert (fractions["checkpoint"] > 0) == (checkpoints > 0)
    first, last = window.split(":")
    assert Run([eventful]).overview((int(first or 0), int(last or 99))).reaches_the_end == reaches_the_end


def test_a_window_limits_peak_memory(eventful):
    def peaks(line):
        line["memory"]["peak_allocated_bytes"] = 70 if line["start_s"] < JOB.start_s + 60 else 50
        line["memory"]["step_peak_allocated_bytes"] = 40 if 41 <= line["step"] <= 44 else None

    edit_lines(shutil.copytree(eventful, Path("run")), "step", peaks)
    windows = (":", "35:", "41:44")
    found = [report_json("run", "--steps", window)["stages"][0]["peak_memory_bytes"] for window in windows]
    assert found == [70, 50, 40]
