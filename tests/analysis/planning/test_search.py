"""The planner and its search, on simulated runs."""

import pytest

from mindspeed_perf.analysis.planning.left_out import ListedToFit, MayBeFaster, MayNotFit, NothingFits
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import planner_for
from mindspeed_perf.analysis.planning.search import TIE, Choice, search, search_with_notes
from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.stacks.configuration.choices import Refusal
from tests.analysis.planning.small_layouts import best_of_all, random_planner
from tests.support.synthetic_job import (
    Job,
    MemoryPressure,
    SlowCompute,
    StageImbalance,
    When,
    restarted,
    step_times_ms,
    write_run,
)


def planned(folder, *jobs):
    for job in jobs:
        write_run(folder, job)
    run = open_run([folder])
    return planner_for(run, run.rows())


def notes_of(result, kind):
    return [note for note in result.notes if isinstance(note, kind)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 3, 5])
def test_it_finds_what_trying_everything_finds(tmp_path, seed):
    planner, vary = random_planner(tmp_path, seed)
    found, (best, tried) = search(planner, vary), best_of_all(planner, vary)
    assert tried > 10 and bool(found) == bool(best)
    if best:
        assert best.step_ms.value <= found[0].step_ms.value <= best.step_ms.value * (1 + TIE)


def test_an_interleaved_job_gets_at_least_the_best_split_of_its_ends(tmp_path):
    planner = planned(tmp_path, Job(stages=8, chunks=2, microbatches=16, steps=10, fault=StageImbalance()))
    ends = planner.what_if(["--decoder-first-pipeline-num-layers=2", "--decoder-last-pipeline-num-layers=2"])
    assert ends.configuration.placement.layers_by_stage == (2, *[10] * 6, 2)
    (best,) = search(planner, {Choice.SPLIT})
    assert best.gain.value >= ends.gain.value - TIE > 0.05


def test_the_advised_split_is_faster_and_ends_the_advice(tmp_path):
    old_stack = {"megatron": "0.12.1"}
    job = Job(stages=4, layers=32, steps=10, fault=StageImbalance(), versions=old_stack)
    (best,) = search(planned(tmp_path, job), {Choice.SPLIT})
    after = restarted(job, layer_split=best.configuration.placement.layers)
    assert best.gain.low <= 1 - step_times_ms(after).mean() / step_times_ms(job).mean() <= best.gain.high
    assert search(planned(tmp_path, after), {Choice.SPLIT}) == []


def test_a_nearly_full_job_gets_room_and_no_interleaving(tmp_path):
    result = search_with_notes(planned(tmp_path, Job(stages=4, steps=10, fault=MemoryPressure())))
    assert result.candidates and notes_of(result, ListedToFit)
    assert {(each.configuration.chunks, each.fit) for each in result.candidates} == {(1, Fit.YES)}


@pytest.mark.slow
def test_the_candidates_differ_and_need_each_of_their_changes(tmp_path):
    planner = planned(tmp_path, Job(stages=2, dp=2, steps=10))
    found = search(planner)
    assert len(found) > 2 and len({each.flags for each in found}) == len(found)
    assert [each.step_ms.value for each in found] == sorted(each.step_ms.value for each in found)
    assert any(not each.consequences.convert_checkpoint for each in found)
    for each in found:
        own = each.configuration
        assert each.fit is Fit.YES and each.gain.low > 0
        assert (own.stages * own.dp_size, own.global_batch_size) == (4, 32)
        for switch in {"--overlap-param-gather", "--use-distributed-optimizer"} & set(each.flags.add):
            others = [word for word in each.flags.add if word not in (switch, "--overlap-param-gather")]
            assert planner.what_if(others).step_ms.value > each.step_ms.value


def test_it_says_what_it_left_out(tmp_path):
    planner = planned(tmp_path, Job(stages=4, microbatches=8, steps=10, device={"total_bytes": 49 * 2**30}))
    result = search_with_notes(planner, {Choice.INTERLEAVING, Choice.MICRO_BATCH})
    assert result.candidates == []
    ((too_large,), (unknown,)) = notes_of(result, MayNotFit), notes_of(result, MayBeFaster)
    assert too_large.prediction.configuration.chunks > 1 and too_large.prediction.fit is not Fit.YES
    assert unknown.prediction.flags.add == ("--micro-batch-size", "1")


def test_on_other_devices_the_best_are_listed_whatever_their_gain(tmp_path):
    planner = planned(tmp_path, Job(stages=2, dp=2, tp=2, steps=10))
    (same_flags,) = search(planner, (), devices=4)
    assert (same_flags.configuration.dp_size, same_flags.flags.add) == (1, ()) and same_flags.gain.high < 0
    assert search_with_notes(planner, (), devices=12) == ([], [NothingFits()])
    with pytest.raises(Refusal, match="7 devices are not a multiple of TP 2"):
        search(planner, devices=7)


def test_it_plans_from_the_steps_since_the_last_change(tmp_path):
    job = Job(steps=40, batch_changes=((11, 16),), fault=SlowCompute(1.5, When(1, 30)))
    planner = planned(tmp_path, job)
    assert planner.job.configuration.microbatches == 16
    assert planner.current.step_ms.value == pytest.approx(step_times_ms(job)[30:].mean(), rel=0.01)
