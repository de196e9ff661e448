"""Peak memory under other configurations, from runs whose figures can be checked by hand."""

from dataclasses import replace

import numpy as np
import pytest

from mindspeed_perf.analysis.planning.memory import Fit, MemoryGrows, MemoryModel, MemoryNote
from mindspeed_perf.analysis.planning.recorded_job import recorded_job
from mindspeed_perf.analysis.simulation.schedules import schedule_for
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.configuration.choices import Placement, Recomputation, RecomputeMethod
from tests.support.run_edits import edit_lines, run_out
from tests.support.synthetic import layers
from tests.support.synthetic_job import Job, MemoryLeak, MemoryPressure, restarted, write_run

GIB = 2**30
JOB = Job(stages=4, steps=6)
FULL = Recomputation(RecomputeMethod.UNIFORM, 1)
INTERLEAVED = Placement(4, (2,) * 8)

# A job whose parts add up. No kernel's buffer or vocabulary disturbs the sums.
MEASURED = Job(
    stages=2, dp=2, steps=4, detail_every=4, arguments={"padded_vocab_size": 0, "seq_length": 16}, noise=0
)
LAYER_PARAMETERS, LAYER_BYTES = 2 * layers.PARAMETERS, 2 * layers.ACTIVATION_BYTES


def model_of(folder):
    run = Run([folder]).overview()
    job = recorded_job(run, run.rows(), graph=None)
    return MemoryModel(job), job.configuration


def written(folder, job):
    write_run(folder, job)
    return model_of(folder)


def gib(model, configuration):
    return [peak.value / GIB for peak in model.peak_bytes(configuration)]


def set_memory(folder, change, rank="*"):
    edit_lines(folder, "step", lambda line: line["memory"].update(change(line)), rank)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_run(folder, MEASURED)
    resting = 4 * LAYER_PARAMETERS * 18
    for rank in range(4):
        peak = resting + (2 - rank // 2) * 4 * LAYER_BYTES
        figures = {"allocated_bytes": resting, "peak_allocated_bytes": peak, "peak_reserved_bytes": peak}
        set_memory(folder, lambda line, figures=figures: figures, rank)
    return model_of(folder)


@pytest.mark.parametrize(
    ("change", "bytes_per_parameter", "held", "in_flight"),
    [
        ({"placement": Placement(2, (5, 3))}, 18, [5, 3], [10, 3]),
        ({"placement": Placement(4, (2,) * 4), "dp_size": 1}, 18, [2] * 4, [8, 6, 4, 2]),
        ({"placement": Placement(1, (8,)), "dp_size": 4, "distributed_optimizer": True}, 9, [8], [8]),
        ({"placement": Placement(2, (2,) * 4)}, 18, [4, 4], [10, 6]),
        ({"micro_batch_size": 4}, 18, [4, 4], [16, 8]),
        ({"global_batch_size": 4}, 18, [4, 4], [4, 4]),
        ({"recomputation": FULL}, 18, [4, 4], [1, 1]),
        ({"recomputation": Recomputation(RecomputeMethod.UNIFORM, 2)}, 18, [4, 4], [2, 2]),
        ({"recomputation": Recomputation(RecomputeMethod.BLOCK, 1)}, 18, [4, 4], [6, 3]),
    ],
)
def test_the_peak_is_the_parameters_and_the_layers_in_flight(
    measured, change, bytes_per_parameter, held, in_flight
):
    model, now = measured
    expected = np.array(held) * LAYER_PARAMETERS * bytes_per_parameter + np.array(in_flight) * LAYER_BYTES
    peaks = model.peak_bytes(replace(now, **change))
    assert [peak.value for peak in peaks] == pytest.approx(expected, rel=0.005) and model.notes == []
    assert all(0.9 * true < peak.low < true < peak.high < 1.1 * true for peak, true in zip(peaks, expected))


@pytest.mark.parametrize("group", [None, 3])
def test_unequal_chunks_are_counted_at_the_fullest_moment(measured, group):
    model, now = measured
    placement = Placement(2, (1, 0, 1, 2, 3, 1))
    target = replace(now, placement=placement, global_batch_size=96, microbatch_group=group)
    for stage, peak in enumerate(model.peak_bytes(target)):
        changes = [
            placement.layers[action.chunk * 2 + stage] * (1 if action.kind is SpanKind.FORWARD else -1)
            for action in schedule_for(2, 3, group).actions(stage, target.microbatches)
        ]
        resting = placement.layers_by_stage[stage] * LAYER_PARAMETERS * 18
        assert peak.value == pytest.approx(resting + np.cumsum(changes).max() * LAYER_BYTES, rel=0.005)


@pytest.mark.parametrize(
    ("job", "note"),
    [(JOB.but(format=1), MemoryNote.FROM_SHAPE), (JOB.but(detail_every=5), MemoryNote.UNEXPLAINED)],
)
def test_without_parts_that_add_up_the_totals_are_shared_among_the_layers(tmp_path, job, note):
    model, now = written(tmp_path, job)
    assert model.peak_bytes(now) == [(peak * GIB,) * 3 for peak in (44, 38, 32, 26)]
    assert model.fits(now) is Fit.YES and model.notes == [note] and not model.is_short
    moved = model.peak_bytes(replace(now, placement=Placement(4, (5, 4, 4, 3))))
    for peak, true in zip(moved, (55, 38, 32, 19.5)):
        assert peak.low < true * GIB < peak.high and peak.value == pytest.approx(true * GIB, rel=0.05)
    sizes = [replace(now, micro_batch_size=size, global_batch_size=64) for size in (1, 4, 8)]
    assert list(map(model.fits, sizes)) == [Fit.YES, Fit.MAYBE, Fit.NO]


def test_the_search_gets_the_same_answers_for_many_placements_at_once(tmp_path):
    model, now = written(tmp_path, JOB)
    splits = [(5, 4, 4, 3), (8, 4, 4, 0), (1, 1, 1, 13), (0, 0, 0, 16)]
    fits = [model.fits(replace(now, placement=Placement(4, split))) is Fit.YES for split in splits]
    assert (model.excess_bytes(now, np.array(splits)) <= 0).all(axis=1).tolist() == fits
    assert fits[0] and not fits[1]


def test_a_nearly_full_stage_is_never_told_that_more_fits(tmp_path):
    model, now = written(tmp_path, JOB.but(fault=MemoryPressure(stage=0)))
    assert model.is_short and model.fits(now) is Fit.YES
    assert model.fits(replace(now, placement=INTERLEAVED)) is Fit.NO
    assert model.fits(replace(now, placement=Placement(4, (4, 5, 4, 3)))) is Fit.MAYBE
    assert model.fits(replace(now, recomputation=FULL)) is Fit.YES


def test_memory_that_is_reserved_and_unused_is_no_room(tmp_path):
    model, now = written(tmp_path, JOB)
    assert model.fits(replace(now, placement=INTERLEAVED)) is Fit.YES
    set_memory(tmp_path, lambda line: {"peak_reserved_bytes": 70 * GIB}, rank=0)
    model, _ = model_of(tmp_path)
    assert model.fits(replace(now, placement=INTERLEAVED)) is Fit.MAYBE
    assert model.fits(replace(now, global_batch_size=64)) is Fit.YES


def test_on_a_device_of_unknown_size_only_less_is_known_to_fit(tmp_path):
    model, now = written(tmp_path, JOB.but(device={"total_bytes": None}))
    changes = [now, replace(now, recomputation=FULL), replace(now, placement=INTERLEAVED)]
    assert list(map(model.fits, changes)) == [Fit.YES, Fit.YES, Fit.MAYBE]


def test_what_ran_out_of_memory_does_not_fit_and_sets_the_limit(tmp_path):
    write_run(tmp_path, JOB.but(state="failed"))
    run_out(tmp_path, 7, allocated_gib=50)
    model, now = model_of(tmp_path)
    assert model.is_short and gib(model, now) == [52, 38, 32, 26]
    assert model.fits(now) is model.fits(replace(now, global_batch_size=64)) is Fit.NO
    assert model.fits(replace(now, placement=Placement(4, (1, 7, 4, 4)))) is Fit.MAYBE
    assert model.fits(replace(now, recomputation=FULL)) is Fit.YES


def test_a_death_with_other_settings_says_nothing_about_the_earlier_ones(tmp_path):
    write_run(tmp_path, JOB)
    later = restarted(JOB, steps=1, state="failed", arguments={"micro_batch_size": 4})
    write_run(tmp_path, later)
    edit_lines(tmp_path, "step", lambda line: line["step"] <= JOB.last_step)
    run_out(tmp_path, 7, allocated_gib=77)
    model, now = model_of(tmp_path)
    assert now.micro_batch_size == 2 and model.fits(now) is Fit.YES


def test_the_first_steps_peak_lacks_the_optimizers_moments(tmp_path):
    model, now = written(tmp_path, JOB.but(steps=1))
    assert gib(model, now)[0] == pytest.approx(44 + 20 * 8 / 18) and MemoryNote.NO_STEADY_PEAK in model.notes


def test_a_checkpoints_peak_is_not_taken_for_activations(tmp_path):
    def with_a_checkpoint(line):
        own = 44 * GIB if line["step"] == 2 else None
        return {
            "step_peak_allocated_bytes": own,
            "peak_allocated_bytes": (60 if line["step"] > 3 else 44) * GIB,
        }

    write_run(tmp_path, JOB)
    set_memory(tmp_path, with_a_checkpoint, rank=0)
    model, now = model_of(tmp_path)
    changes = [now, replace(now, recomputation=FULL), replace(now, micro_batch_size=4)]
    assert [gib(model, change)[0] for change in changes] == pytest.approx([60, 60, 68])


@pytest.mark.parametrize(("planned", "fit"), [(None, Fit.MAYBE), (1000, Fit.MAYBE), (20, Fit.YES)])
def test_a_leak_needs_room_until_the_last_step(tmp_path, planned, fit):
    model, now = written(tmp_path, JOB.but(steps=10, fault=MemoryLeak(), arguments={"train_iters": planned}))
    assert model.fits(now) is model.fits(replace(now, recomputation=FULL)) is fit
    assert MemoryGrows(MemoryLeak().bytes_per_step) in model.notes


def test_a_stage_that_left_no_record_is_estimated_from_the_others(tmp_path):
    write_run(tmp_path, JOB)
    edit_lines(tmp_path, "step", lambda line: line.update(memory=None), rank=1)
    model, now = model_of(tmp_path)
    peak = model.peak_bytes(now)[1]
    assert peak.low < 38 * GIB < peak.high and peak.value == pytest.approx(38 * GIB, rel=0.1)


def test_without_memory_figures_nothing_is_claimed(tmp_path):
    write_run(tmp_path, JOB)
    edit_lines(tmp_path, "step", lambda line: line.update(memory=None))
    model, now = model_of(tmp_path)
    assert model.peak_bytes(now) is None and model.fits(now) is Fit.UNKNOWN and model.notes == []
