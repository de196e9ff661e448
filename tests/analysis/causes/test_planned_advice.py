"""The findings take their flags and gains from the planner, on simulated jobs."""

import contextlib
import io
import json
import shlex

import pytest

from mindspeed_perf.analysis.causes import advisor
from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.cli import main
from tests.support.runs import load_run, report_json
from tests.support.synthetic_job import (
    Job,
    MemoryPressure,
    SlowHost,
    SlowRank,
    StageImbalance,
    When,
    write_run,
)

JOB = Job(stages=4, dp=2, layers=32, steps=8)
HEAVY = JOB.but(fault=StageImbalance())


def findings_of(folder, job):
    write_run(folder, job)
    return {one["cause"]: one for one in report_json(folder)["findings"]}


def what_if(folder, *findings):
    without = [f"--without={flag}" for one in findings for flag in one["remove_flags"] or ()]
    flags = [word for one in findings for word in one["flags"] or ()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["plan", str(folder), "--json", *without, *(["--", *flags] if flags else [])]) == 0
    return json.loads(output.getvalue())["candidates"][0]


@pytest.fixture
def planners(monkeypatch):
    built, planner_for = [], advisor.planner_for
    monkeypatch.setattr(advisor, "planner_for", lambda *job: built.append(job) or planner_for(*job))
    return built


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (JOB, "bubble"),
        (JOB.but(layers=4), "bubble"),
        (HEAVY, "stage_imbalance"),
        (HEAVY.but(chunks=2, versions={"mindspeed_llm": "2.3.0"}), "stage_imbalance"),
        (JOB.but(chunks=2, microbatches=24, transfer_ms=6), "exposed_communication"),
    ],
    ids=["interleaving", "a larger batch", "a split", "empty layers", "an overlap"],
)
def test_a_gain_is_the_one_that_plan_gives_for_its_flags(tmp_path, job, cause):
    found = findings_of(tmp_path, job)[cause]
    planned = what_if(tmp_path, found)
    assert planned["fits"] and found["gain_fraction"] == pytest.approx(planned["gain_fraction"], abs=1e-4)
    assert "--micro-batch-size" not in (found["flags"] or ())


@pytest.mark.slow
def test_a_full_stage_gets_flags_that_fit_with_their_cost_and_is_not_told_to_interleave(tmp_path):
    found = findings_of(tmp_path, JOB.but(fault=MemoryPressure()))
    memory, bubble = found["memory_pressure"], found["bubble"]
    planned = what_if(tmp_path, memory)
    peak = max(planned["peak_memory_bytes"])
    assert planned["fits"] and peak < memory["figures"]["allocated_bytes"]
    assert f"peak is {peak / 2**30:.1f} GiB" in memory["advice"] and "A step then takes" in memory["advice"]
    assert bubble["figures"]["chunks"] == 1 and what_if(tmp_path, memory, bubble)["fits"]


def test_no_overlap_that_needs_memory_is_advised_on_a_full_stage(tmp_path):
    engine = {"sequence_parallel": True, "transformer_impl": "transformer_engine", "tp_comm_overlap": False}
    job = Job(stages=1, tp=2, microbatches=4, steps=10, detail_every=8, collective_ms=1, arguments=engine)
    exposed = findings_of(tmp_path, job.but(fault=MemoryPressure(cleaning_ms=1)))["exposed_communication"]
    assert exposed["flags"] is None and "needs memory" in exposed["advice"]


def test_two_ways_to_place_the_layers_are_given_as_a_choice_and_quoted_for_a_shell(tmp_path):
    found = findings_of(tmp_path, HEAVY)
    split, bubble = found["stage_imbalance"], found["bubble"]
    assert "cannot be combined" in bubble["advice"] and "cannot be combined" not in split["advice"]
    assert bubble["gain_fraction"] > split["gain_fraction"] and "|" in bubble["flags"][1]
    assert shlex.split(bubble["advice"].split("Pass ")[1].split(". ")[0]) == bubble["flags"]


@pytest.mark.slow
def test_layers_do_not_move_off_a_stage_for_its_slow_devices(tmp_path):
    job = JOB.but(steps=30, ranks_per_host=2, fault=(HEAVY.fault, SlowHost(1, 2, When(22))))
    assert findings_of(tmp_path / "became", job)["stage_imbalance"]["figures"]["advised_layers"] == [
        9,
        9,
        9,
        5,
    ]
    found = findings_of(
        tmp_path / "always", JOB.but(dp=1, fault=(StageImbalance(factor=2), SlowRank(1, 1.8)))
    )
    assert found["stage_imbalance"]["flags"] is None and found["bubble"]["figures"]["chunks"] == 1


def test_no_batch_size_is_advised_where_a_schedule_sets_it(tmp_path):
    job = JOB.but(layers=4, arguments={"step_batch_size_schedule": "0:16 1B:32"})
    assert findings_of(tmp_path, job)["bubble"]["flags"] is None


@pytest.mark.slow
def test_a_nearly_full_job_gets_a_split_that_fits(tmp_path):
    heavy = findings_of(tmp_path, JOB.but(fault=(MemoryPressure(), StageImbalance())))["stage_imbalance"]
    assert heavy["figures"]["advised_layers"][0] < 8 and what_if(tmp_path, heavy)["fits"]


def test_an_overlap_that_changes_the_checkpoint_says_so(tmp_path):
    sharded = {"use_distributed_optimizer": True, "dist_ckpt_optim_fully_reshardable": False}
    arguments = {**sharded, "ckpt_format": "torch_dist", "overlap_grad_reduce": False}
    found = findings_of(tmp_path, JOB.but(stages=1, grad_sync_ms=200, arguments=arguments))
    assert "Convert the checkpoint first." in found["exposed_communication"]["advice"]


def test_a_job_that_needs_no_advice_builds_no_planner(tmp_path, planners):
    assert findings_of(tmp_path, JOB.but(stages=1)) == {} and planners == []


def test_a_failure_of_the_planner_costs_only_the_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(advisor, "planner_for", lambda *job: 1 / 0)
    write_run(tmp_path, HEAVY)
    report = report_json(tmp_path)
    heavy, bubble = report["findings"]
    assert heavy["flags"] is None and heavy["gain_fraction"] == heavy["figures"]["even_gain_fraction"] > 0.1
    assert bubble["cause"] == "bubble" and "ZeroDivisionError" in report["notes"][0]


@pytest.mark.slow
def test_answers_are_kept_until_the_costs_change(tmp_path, planners):
    write_run(tmp_path, JOB.but(steps=24, fault=StageImbalance(when=When(11))))
    run, kept = load_run([tmp_path]), advisor.KeptAnswers()
    first, second = (diagnose(run, run.rows()[:count], kept).findings for count in (6, 7))
    assert len(planners) == 1 and first[0].remedy == second[0].remedy
    assert diagnose(run, run.rows(), kept).findings[-1].remedy != first[0].remedy and len(planners) == 2
