"""A heavy stage beside other faults, and after its advice was taken, on simulated jobs."""

import pytest

from tests.support.runs import report_json
from tests.support.synthetic_job import (
    Job,
    SequenceImbalance,
    SlowHost,
    SlowRank,
    StageImbalance,
    When,
    step_times_ms,
    true_cost,
    write_run,
)

JOB = Job(stages=4, dp=2, layers=32, steps=12, fault=StageImbalance())


def heavy_stages(folder, job):
    write_run(folder, job)
    return [one for one in report_json(folder)["findings"] if one["cause"] == "stage_imbalance"]


def gain_of_split(job, finding):
    split = tuple(finding["figures"]["advised_layers"])
    return 1 - step_times_ms(job.but(layer_split=split))[3:].sum() / step_times_ms(job)[3:].sum()


INTERLEAVED = Job(stages=8, chunks=2, microbatches=16, steps=8, fault=StageImbalance())


@pytest.mark.slow
def test_a_layout_beats_what_the_flags_for_the_end_stages_can_do(tmp_path):
    (found,) = heavy_stages(tmp_path, INTERLEAVED)
    by_the_ends = {"figures": {"advised_layers": [2, 10, 10, 10, 10, 10, 10, 2]}}
    assert found["flags"] == ["--pipeline-model-parallel-layout", "Et*4|(t*5|)*4(t*4|)*10L"]
    advised = INTERLEAVED.but(layout=(4, *[5] * 4, *[4] * 10, 0))
    gain = 1 - step_times_ms(advised)[3:].sum() / step_times_ms(INTERLEAVED)[3:].sum()
    assert found["gain_fraction"] == pytest.approx(gain, abs=0.02)
    assert gain > gain_of_split(INTERLEAVED, by_the_ends)


@pytest.mark.slow
def test_a_slow_first_stage_is_named_although_even_stages_would_gain_little(tmp_path):
    job = Job(dp=8, layers=24, microbatches=4, steps=12, fault=StageImbalance(0, 1.39))
    (found,) = heavy_stages(tmp_path, job)
    assert found["stage"] == 0 and found["figures"]["even_gain_fraction"] < 0.03


@pytest.mark.slow
def test_interleaved_middle_stages_may_take_all_the_layers_that_they_can(tmp_path):
    job = INTERLEAVED.but(versions={"megatron": "0.12.1"})
    (found,) = heavy_stages(tmp_path, job)
    assert found["figures"]["advised_layers"] == [2, 10, 10, 10, 10, 10, 10, 2]
    assert found["gain_fraction"] == pytest.approx(gain_of_split(job, found), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", [JOB, JOB.but(stages=2, layers=8, fault=StageImbalance(factor=1.75))], ids="42"
)
def test_a_job_that_took_the_advice_is_left_in_peace(tmp_path, job):
    (found,) = heavy_stages(tmp_path / "before", job)
    assert (
        heavy_stages(tmp_path / "after", job.but(layer_split=tuple(found["figures"]["advised_layers"]))) == []
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [SlowRank(7, 1.5), SlowRank(2, 1.2), SlowHost(1, 2, When(22)), SequenceImbalance(0.3)],
    ids=["a slow rank in it", "a slow rank elsewhere", "a stage that became slow", "uneven data"],
)
def test_it_is_found_beside_another_fault(tmp_path, other):
    job = JOB.but(steps=30, ranks_per_host=2, fault=(StageImbalance(), other))
    (found,) = heavy_stages(tmp_path, job)
    assert found["stage"] == 3 and found["gain_fraction"] == pytest.approx(
        gain_of_split(job, found), abs=0.02
    )


@pytest.mark.slow
def test_behind_uneven_data_it_says_what_the_split_is_worth_once_that_is_fixed(tmp_path):
    job = JOB.but(stages=2, dp=16, layers=24, microbatches=4, fault=(JOB.fault, SequenceImbalance(0.6)))
    (found,) = heavy_stages(tmp_path, job)
    assert found["gain_fraction"] == pytest.approx(gain_of_split(job, found), abs=0.01)
    later = gain_of_split(job.but(fault=JOB.fault), found)
    assert found["gain_after_first_fraction"] == pytest.approx(later, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dp", "fault", "ranks"), [(1, SlowRank(3), [3]), (1, SlowRank(0), [0]), (2, SlowHost(3), [6, 7])]
)
def test_an_end_stage_that_is_slow_in_every_chunk_has_a_slow_device(tmp_path, dp, fault, ranks):
    job = JOB.but(dp=dp, chunks=2, ranks_per_host=2, fault=fault)
    assert heavy_stages(tmp_path, job) == []
    first = report_json(tmp_path)["findings"][0]
    assert (first["cause"], first["ranks"]) == ("slow_rank", ranks)
    assert first["gain_fraction"] == pytest.approx(true_cost(job), abs=0.03)
    assert first["figures"]["factor"] == pytest.approx(fault.factor, abs=0.03)
