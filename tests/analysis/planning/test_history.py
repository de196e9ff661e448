"""What lies behind and ahead of the recorded steps: a batch that grows, and launches that died."""

import pytest

from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import planner_for
from mindspeed_perf.analysis.planning.search import Choice, search
from mindspeed_perf.stacks.configuration.choices import Refusal
from tests.support.run_edits import edit_lines, run_out
from tests.support.runs import load_run, report_json
from tests.support.synthetic_job import Job, restarted, step_times_ms, write_run

JOB = Job(stages=4, dp=2, layers=32, microbatches=16, steps=12)
RAMP = {"rampup_batch_size": [4, 4, 100_000], "global_batch_size": 64}
SCHEDULE = {"step_batch_size_schedule": "0:4 1B:64", "global_batch_size": None}
FULL_FIRST_STAGE = ["--decoder-first-pipeline-num-layers", "14", "--decoder-last-pipeline-num-layers", "6"]
INTERLEAVE = ["--num-layers-per-virtual-pipeline-stage", "4"]


def planner_of(folder, *jobs):
    for job in jobs:
        write_run(folder, job)
    run = load_run([folder])
    return planner_for(run, run.rows())


@pytest.mark.parametrize("arguments", [RAMP, SCHEDULE], ids=["ramp-up", "schedule"])
def test_a_growing_batch_is_planned_at_its_full_size(tmp_path, arguments):
    planner = planner_of(tmp_path, JOB.but(microbatches=1, arguments=arguments))
    assert planner.current.configuration.global_batch_size == 64
    assert planner.current.step_ms.value == pytest.approx(step_times_ms(JOB)[3:].mean(), rel=0.03)
    assert planner.what_if(FULL_FIRST_STAGE).fit is not Fit.YES
    assert search(planner, [Choice.SPLIT]) == []
    (bubble,) = report_json(tmp_path)["findings"]
    assert bubble["flags"] is None and "grows by itself, to 16 microbatches" in bubble["advice"]


def test_a_ramp_up_binds_the_plan_until_a_checkpoint_lies_beyond_it(tmp_path):
    ended = JOB.but(microbatches=1, batch_changes=((5, 16),), arguments=RAMP, state="running")
    with pytest.raises(Refusal, match="--rampup-batch-size, at a batch of 4"):
        planner_of(tmp_path, ended).what_if(INTERLEAVE)
    resumed = restarted(ended, microbatches=16, batch_changes=())
    assert planner_of(tmp_path, resumed).what_if(INTERLEAVE).configuration.chunks == 2


@pytest.mark.slow
@pytest.mark.parametrize("goes_back", [False, True], ids=["last", "before a return to the old flags"])
def test_flags_that_ran_out_of_memory_do_not_fit_and_are_not_advised(tmp_path, goes_back):
    first = JOB.but(state="running")
    assert planner_of(tmp_path, first).what_if(INTERLEAVE).fit is Fit.YES
    died = restarted(first, chunks=2, overlap_p2p=True, steps=1)
    write_run(tmp_path, died)
    edit_lines(tmp_path, "step", lambda line: line["step"] < died.first_step)
    run_out(tmp_path, died.first_step, 77)
    back = restarted(first, launch="back", start_s=died.start_s + 1000)
    planner = planner_of(tmp_path, *[back] * goes_back)
    assert planner.what_if(INTERLEAVE).fit is Fit.NO and planner.current.fit is Fit.YES
    most = max(peak.high for peak in planner.current.peak_bytes)
    tried = planner.what_if(INTERLEAVE).peak_bytes[0].value
    for each in search(planner, [Choice.INTERLEAVING]):
        assert each.configuration.chunks != 2 and each.peak_bytes[0].high <= max(most, 0.93 * tried)


def test_a_job_that_died_before_its_first_step_is_told_how_to_get_one(tmp_path):
    write_run(tmp_path, JOB.but(steps=1, state="running"))
    edit_lines(tmp_path, "step", lambda line: False)
    run_out(tmp_path, 1, 77)
    with pytest.raises(Refusal, match=r"ran out of memory before it finished a step.*full recomputation"):
        planner_of(tmp_path)
