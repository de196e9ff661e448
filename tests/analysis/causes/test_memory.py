"""Leaks, shifts and fragmentation, in simulated jobs whose memory figures are edited."""

import itertools
import json
import math
import random

import pytest

from tests.support.run_edits import edit_lines
from tests.support.runs import report_json
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, MemoryPressure, SlowRank, write_run

MIB, GIB = 2**20, 2**30
# Of 80 GiB, each rank holds 20 between steps and 44 at its peak.
JOB = Job(stages=1, dp=2, microbatches=2, steps=60)
RESTARTED = JOB.but(first_step=61, launch="20250615-160640.000-0000", start_s=JOB.start_s + 3600)


def holding(extra_gib):
    """An edit of one rank's step lines: it holds `extra_gib(step)` more."""
    highest = [0]

    def change(line):
        extra = int(extra_gib(line["step"]) * GIB)
        highest[0] = max(highest[0], extra)
        line["memory"] = {
            name: value + (0 if "bytes" not in name else extra if name == "allocated_bytes" else highest[0])
            for name, value in line["memory"].items()
        }

    return change


def write(folder, job, extra_gib=None, rank=1):
    """Adds a launch."""
    own = folder / job.launch
    write_run(own, job)
    if extra_gib:
        edit_lines(own, "step", holding(extra_gib), rank)
    return own


def run_out(folder, step, allocated_gib, reserved_gib, asked="2.00 GiB", rank=1):
    memory = {"allocated_bytes": allocated_gib * GIB, "reserved_bytes": reserved_gib * GIB}
    event = {"type": "oom", "error": "OutOfMemoryError", "step": step, "time_s": 4e9, "memory": memory}
    with next(folder.glob(f"rank-{rank:05d}/*.jsonl")).open("a") as file:
        print(json.dumps({**event, "message": f"CUDA out of memory. Tried to allocate {asked}."}), file=file)


def on_memory(report):
    return [finding for finding in report["findings"] if finding["cause"].startswith("memory")]


def notes_on_memory(report):
    return [note for note in report["notes"] if "memory of" in note]


def noise(step):
    return random.Random(step).random()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra_gib", "first_step", "gib_per_step", "full_step"),
    [
        (lambda step: step / 4, 4, 1 / 4, 144),
        (lambda step: max(0, step - 40), 40, 1, 76),
        (lambda step: step / 4 + noise(step), 4, 1 / 4, 142),
        (lambda step: step // 8 * 2, 4, 1 / 4, 146),
        (lambda step: step / 4 + 6 * (step > 30), 4, 1 / 4, 120),
        (lambda step: step / 4 + step % 6 / 2, 4, 1 / 4, 138),
    ],
    ids=["steady", "begins late", "noisy", "in stairs", "with a jump", "under a sawtooth"],
)
def test_a_leak_has_its_rank_onset_rate_and_end(tmp_path, extra_gib, first_step, gib_per_step, full_step):
    report = report_json(write(tmp_path, JOB.but(format=1), extra_gib))
    (leak,) = report["findings"]
    assert (leak["cause"], leak["ranks"], leak["last_step"]) == ("memory_leak", [1], None)
    assert leak["first_step"] == pytest.approx(first_step, abs=4)
    assert leak["figures"]["bytes_per_step"] == pytest.approx(gib_per_step * GIB, rel=0.15)
    assert leak["figures"]["full_step"] == pytest.approx(full_step, rel=0.1)
    assert (report["verdict"], leak["gain_fraction"]) == ("degraded", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra_gib",
    [
        lambda step: min(step, 8),
        lambda step: 10 * (1 - math.exp(-step / 12)),
        lambda step: 8 * (step > 30),
        lambda step: 4 * (step > 25) + 4 * (step > 50),
        lambda step: step % 7,
        lambda step: (step + 2) % 21 / 2,
        lambda step: 6 * noise(step),
        lambda step: min(step, 48) / 2,
    ],
    ids=["warm-up", "a cache", "a jump", "two", "sawtooth", "slow sawtooth", "variation", "levelled off"],
)
def test_other_changes_are_no_leak(tmp_path, extra_gib):
    report = report_json(write(tmp_path, JOB, extra_gib))
    assert (report["findings"], report["verdict"]) == ([], "healthy")
    assert not any("grows" in note or "fell" in note for note in notes_on_memory(report))


def test_neither_is_the_allocators_cache_or_a_batch_size_ramp(tmp_path):
    run = write(tmp_path, JOB, lambda step: step // 6)
    edit_lines(run, "step", lambda line: line["memory"].update(reserved_bytes=(40 + line["step"] / 2) * GIB))
    assert [finding["ranks"] for finding in on_memory(report_json(run))] == [[1]]
    edit_lines(run, "step", lambda line: line.update(batch_size=4 + 4 * (line["step"] // 6)))
    assert on_memory(report_json(run)) == []


@pytest.mark.parametrize(("train_iters", "is_a_fault"), [(100, False), (5000, True)])
def test_slow_growth_is_a_fault_only_if_the_job_lasts_long_enough(tmp_path, train_iters, is_a_fault):
    job = JOB.but(arguments={"train_iters": train_iters})
    report = report_json(write(tmp_path, job, lambda step: step / 64))
    assert len(on_memory(report)) == is_a_fault != len(notes_on_memory(report))
    assert "16.0 MiB a step" in str(report) and "near step 2304" in str(report)


@pytest.mark.parametrize(("train_iters", "first"), [(10**6, "memory_leak"), (80, "slow_rank")])
def test_a_leak_comes_first_when_it_will_end_the_job(tmp_path, train_iters, first):
    job = JOB.but(fault=SlowRank(0, 1.5), arguments={"train_iters": train_iters})
    causes = [each["cause"] for each in report_json(write(tmp_path, job, lambda step: step / 8))["findings"]]
    assert causes[0] == first and sorted(causes) == ["memory_leak", "slow_rank"]


@pytest.mark.parametrize("steps", [6, 36])
def test_after_a_death_by_a_leak_nothing_advises_recomputing(tmp_path, steps):
    job = JOB.but(steps=steps, state="failed", fault=SlowRank(0, 1.5))
    run = write(tmp_path, job, lambda step: 35.9 * step / steps)
    run_out(run, steps + 1, 79, 80)
    report = report_json(run)
    assert on_memory(report) == report["findings"][:1] and "recompute more" not in str(report)
    figures = report["findings"][0]["figures"]
    assert figures["out_of_memory_step"] == figures["full_step"] == steps + 1


@pytest.mark.parametrize(
    ("steps", "later_gib", "last_step", "full_step"),
    [(60, lambda step: (step - 60) / 4, None, 204), (60, None, 60, None), (9, None, None, 213)],
    ids=["leaks again", "fixed", "too soon to tell"],
)
def test_a_restart_gives_the_memory_back(tmp_path, steps, later_gib, last_step, full_step):
    write(tmp_path, JOB, lambda step: step / 4)
    write(tmp_path, RESTARTED.but(steps=steps), later_gib)
    report = report_json(*tmp_path.iterdir())
    (leak,) = on_memory(report)
    assert (leak["first_step"], leak["last_step"]) == (4, last_step) and not notes_on_memory(report)
    assert last_step or leak["figures"]["full_step"] == pytest.approx(full_step, abs=1)


def test_a_leak_is_found_in_a_sample_of_a_long_run(tmp_path, monkeypatch):
    monkeypatch.setattr("mindspeed_perf.analysis.sources.run.MOST_LINES", 500)
    leak = holding(lambda step: max(0, step - 1000) / 128)
    write_long_run(tmp_path, JOB.but(steps=20), 3000, lambda rank, line: rank == 1 and leak(line))
    report = report_json(tmp_path)
    (found,) = on_memory(report)
    assert report["analysed_steps"]["count"] < 300 and found["first_step"] == pytest.approx(1000, abs=200)
    assert (found["figures"]["bytes_per_step"], found["figures"]["full_step"]) == (8 * MIB, 5608)
    run_out(tmp_path, 3001, 79, 80)
    (earlier,) = on_memory(report_json(tmp_path, "--steps", ":2500"))
    assert (earlier["figures"]["out_of_memory_step"], earlier["figures"]["full_step"]) == (None, 5608)


@pytest.mark.parametrize(("limit_gib", "full_step"), [(64, 224), (None, None)])
def test_the_ranks_of_a_host_share_its_memory(tmp_path, limit_gib, full_step):
    run = write(tmp_path, JOB.but(dp=4, ranks_per_host=2))
    edit_lines(run, "run", lambda line: line.update(host_memory_bytes=limit_gib and limit_gib * GIB))
    edit_lines(run, "step", lambda line: line.update(host_rss_bytes=4 * GIB + line["step"] * 128 * MIB))
    (leak,) = report_json(run)["findings"]
    assert [leak["figures"][key] for key in ("memory", "bytes_per_step", "full_step")] == [
        *("host", 128 * MIB, full_step)
    ]
    assert ("cannot say when" in leak["evidence"]) == (limit_gib is None)


def test_a_shift_is_a_note_with_its_ranks_and_what_it_coincides_with(tmp_path):
    run = write(tmp_path, JOB, lambda step: 8 * (step > 30))
    edit_lines(run, "step", lambda line: line["device_ms"].update(evaluate=50 * (line["step"] == 30)))
    assert notes_on_memory(report_json(run)) == [
        "In step 31, the device memory of rank 1 rose by 8.0 GiB. That coincides with an evaluation."
    ]


CUDA, NPU, ON = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "state", "shortage", "advice"),
    [
        ({}, (19, 76), "fragmented", f"Set {CUDA}={ON}."),
        ({"format": 1}, (19, 76), "fragmented", f"Set {CUDA}={ON}, if the job does not have it yet."),
        ({"settings": {CUDA: "max_split_size_mb:64"}}, (19, 76), "fragmented", f"size_mb:64,{ON}."),
        (
            {"device": {"kind": "npu"}, "settings": {NPU: "max_split_size_mb:64"}},
            *((19, 76), "fragmented", f"Set {NPU}={ON}."),
        ),
        ({"settings": {"PYTORCH_ALLOC_CONF": ON}}, (19, 76), "fragmented", "are already on"),
        ({"arguments": {"nccl_ub": True}}, (19, 76), "fragmented", "cannot be used with --nccl-ub"),
        ({}, (77, 79), "full", "The predicted peak is"),
        ({}, (30, 31, "60.00 GiB"), "full", "The predicted peak is"),
        ({}, (30, 31), "outside_allocator", "another process"),
    ],
)
def test_the_reason_for_running_out_of_memory(tmp_path, changes, state, shortage, advice):
    run = write(tmp_path, JOB.but(steps=2, state="failed", **changes))
    run_out(run, 3, *state)
    (found,) = on_memory(report_json(run))
    assert (found["ranks"], found["first_step"], found["figures"]["shortage"]) == ([1], 3, shortage)
    assert advice in found["advice"] and bool(found["flags"]) == (shortage == "full")
    assert on_memory(report_json(run, "--steps", "1:1")) == []


@pytest.mark.parametrize(("last", "last_step"), [(60, None), (40, 40)])
def test_retries_with_room_to_spare_are_fragmentation_from_their_first_step(tmp_path, last, last_step):
    run, retries = write(tmp_path, JOB), itertools.count(1)

    def retry(line):
        count = next(retries) if 21 <= line["step"] <= last else 0 if line["step"] < 21 else last - 20
        line["memory"].update(alloc_retries=count, peak_reserved_bytes=79 * GIB)

    edit_lines(run, "step", retry, rank=1)
    edit_lines(
        run, "step", lambda line: line.update(step_ms=line["step_ms"] * (1 + (21 <= line["step"] <= last)))
    )
    (found,) = on_memory(report_json(run))
    assert (found["ranks"], found["first_step"], found["last_step"]) == ([1], 21, last_step)
    assert found["gain_fraction"] == pytest.approx(0.5, abs=0.02) and f"{CUDA}={ON}" in found["advice"]


def test_a_full_device_that_then_runs_out_is_one_finding(tmp_path):
    run = write(tmp_path, JOB.but(fault=MemoryPressure(0), state="failed"))
    run_out(run, 61, 77, 79)
    (found,) = on_memory(report_json(run))
    assert found["figures"]["shortage"] == "full" and found["first_step"] < 10
    assert "retried" in found["evidence"] and "In step 61, rank 1" in found["evidence"]
