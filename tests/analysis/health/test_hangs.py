"""A hang leads to the rank that waits for nobody, or to no rank at all."""

import shutil
from pathlib import Path

import pytest

from tests.support.heartbeats import (
    CHECKPOINT,
    EVALUATE,
    FORWARD,
    GRAD_SYNC,
    OPTIMIZER,
    RECEIVE,
    behind,
    group,
    stack,
)

NOBODY = ([], None)
PIPELINE, TENSOR = "pipeline_model_parallel", "tensor_model_parallel"


def call(run, rank, op, role, sequence, *spans, **keys):
    groups = [group(one, run.ranks, sequence if one == role else 10) for one in ("world", PIPELINE)]
    run.stall(rank, *spans, collective={"op": op, "group": role}, groups=groups, stack=stack(op), **keys)


def test_a_skipped_collective_leads_the_terminal_and_the_page(run):
    call(run, 0, "barrier", "world", 11, progress_s=1_750_000_000)
    for rank in (1, 2, 3):
        call(run, rank, "all_reduce", PIPELINE, 11, progress_s=1_750_000_001)
    assert run.suspects() == ([0], "skipped_collective")
    assert [one["full_stack"] for one in run.health()["groups"]] == [stack("barrier"), stack("all_reduce")]
    for text in (run.text("--html", "page.html"), Path("page.html").read_text()):
        expected = [
            "Suspect: rank 0 (node-000)",
            "Last progress: 2025-06-15 15:06:41 UTC",
            "Next: find the collective",
            "Ranks 1-3 wait in all-reduce 11 of the pipeline group, which rank 0 has not entered.",
            "Step time",
        ]
        assert sorted(expected, key=text.index) == expected and "No fault stands out" not in text
        assert text.count("line 1, in all_reduce") == text.count("line 1, in barrier") == 1


@pytest.mark.parametrize("dp", [2, 3])
def test_replicas_that_wait_for_the_deadlocked_pipeline_do_not_hide_who_skipped(make_run, dp):
    run = make_run(dp=dp)
    pipeline = run.ranks[::dp]
    for rank in run.ranks:
        run.stall(rank, groups=[group("world", run.ranks, 11)])
    for rank in pipeline:
        role = PIPELINE if rank else "model_parallel"
        groups = [group("world", run.ranks, 10), group(role, pipeline, 4)]
        run.stall(rank, collective={"op": "all_reduce", "group": role}, groups=groups)
    assert run.suspects() == ([0], "skipped_collective")


@pytest.mark.parametrize(("step", "expected"), [(7, ([0], "skipped_collective")), (6, NOBODY)])
def test_a_rank_in_a_transfer_has_skipped_a_collective_only_if_it_is_past_it(run, step, expected):
    for rank in run.ranks:
        call(run, rank, "all_reduce", PIPELINE, 11)
    run.stall(0, RECEIVE, step=step)
    assert run.suspects() == expected


def test_a_deadlock_of_equal_halves_has_no_suspect(run):
    for rank in run.ranks:
        call(run, rank, "all_reduce", PIPELINE if rank < 2 else "world", 11)
    assert run.suspects() == NOBODY and "does not single out a rank" in run.text()


def test_a_collective_that_all_have_entered_has_no_suspect(run):
    for rank in run.ranks:
        call(run, rank, "all_reduce", "world", 11)
    assert run.suspects() == NOBODY and run.health()["collectives"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spans", "step"), [([], None), ([], 6), ([CHECKPOINT], 6)], ids=["set-up", "log", "save"]
)
def test_sequence_numbers_find_the_late_rank_among_equal_stacks(run, spans, step):
    for rank in run.ranks:
        run.stall(rank, *spans, step=step, groups=[group("world", run.ranks, 10 if rank == 2 else 11)])
    assert run.suspects() == ([2], "waits_for_nobody")
    assert "Ranks 0-1, 3 wait in collective 11 of the world group, which rank 2 has not" in run.text()


def test_a_pipeline_groups_numbers_are_not_compared(run):
    for rank in run.ranks:
        run.stall(rank, groups=[group(PIPELINE, run.ranks, 40 if rank in (0, 3) else 80)])
    assert run.suspects() == NOBODY and run.health()["collectives"] == []


def test_a_hung_kernel_is_found_though_its_host_has_run_ahead_of_the_others(run):
    for rank in run.ranks:
        device = behind(FORWARD if rank == 1 else RECEIVE)
        run.stall(rank, OPTIMIZER, device=device, groups=[group("world", run.ranks, 11 if rank == 1 else 10)])
    assert run.suspects() == ([1], "device_stuck")
    assert "The device is still in step 6, in forward-compute (microbatch 2)." in run.text()


def test_without_the_devices_position_the_healthy_replica_is_not_accused(make_run):
    run = make_run(stages=2, dp=2)
    for rank in run.ranks:
        run.stall(rank, *([RECEIVE] if rank % 2 else []), device=None)
    assert run.suspects() == NOBODY and not any(one["differs"] for one in run.health()["groups"])


def test_ranks_in_the_optimizer_are_not_accused_while_another_device_is_further_back(run):
    for rank in run.ranks:
        run.stall(rank, OPTIMIZER, device=behind(GRAD_SYNC if rank in (0, 3) else OPTIMIZER))
    assert run.suspects() == NOBODY


@pytest.mark.parametrize(
    ("enqueued", "started", "expected"),
    [((8, 7), (None, None), [1]), ((9, 9), (8, 7), [1]), ((9, 9), (None, None), [0, 1])],
    ids=["a late host", "Flight Recorder", "no difference"],
)
def test_within_a_tensor_parallel_group(make_run, enqueued, started, expected):
    run = make_run(stages=1, dp=4)
    run.change_headers(lambda line: line["layout"].update(tp_size=2))
    for rank in (0, 1):
        recorder = [{"group": TENSOR, "started": started[rank]}]
        groups = [group(TENSOR, (0, 1), enqueued[rank])]
        run.stall(rank, FORWARD, device=behind(FORWARD), groups=groups, flight_recorder=recorder)
        run.stall(rank + 2, GRAD_SYNC, device=behind(GRAD_SYNC))
    assert run.suspects()[0] == expected


def test_a_rank_that_holds_the_lock_shows_its_training_threads_stack(run):
    for rank in run.ranks:
        run.stall(rank, RECEIVE)
    run.beat(2, RECEIVE, at_s=-300)  # Where it happened to be at its last beat.
    run.hold_lock(2, "native_call")
    assert run.suspects() == ([2], "holds_lock")
    assert "in native_call" in run.text() and "another_thread" not in run.text()


def test_a_device_error_names_its_rank(run):
    for rank in run.ranks:
        run.stall(rank, RECEIVE)
    run.stall(3, RECEIVE, device={"state": "error", "error": "AcceleratorError"})
    assert run.suspects() == ([3], "device_error") and "The device raised AcceleratorError" in run.text()


@pytest.mark.parametrize(("quiet_s", "expected"), [(0, ([3], "still_running")), (299, NOBODY)])
def test_a_rank_that_has_not_stalled_is_suspect_only_if_it_makes_progress(run, quiet_s, expected):
    for rank in run.ranks:
        run.stall(rank, RECEIVE)
    run.beat(3, RECEIVE, quiet_s=quiet_s)
    assert run.suspects() == expected


def test_a_rank_without_records_may_be_the_cause(run):
    for rank in run.ranks:
        run.stall(rank, *([RECEIVE] if rank else []))
    assert run.suspects() == ([0], "waits_for_nobody")
    run.alive.remove(3)
    shutil.rmtree(run.path(3).parent)
    assert run.suspects() == NOBODY and "may lie with the 1 rank without records" in run.text()


def test_the_hung_rank_stays_the_suspect_after_its_peers_time_out(run):
    for rank in run.ranks:
        run.lose_peer(rank, at_s=-100)
    run.stall(1, FORWARD, at_s=-100)
    run.terminate(1)
    assert run.suspects() == ([1], "waits_for_nobody")


def skip_in_first_group(run, size, others):
    """Rank 1 skips collective 8 of its TP group. The other groups have come to collective `others`."""
    for rank in run.ranks:
        first, waits = rank - rank % size, rank < size and rank != 1
        sequence = others if first else 7 + waits
        groups = [group("world", run.ranks, 11 - waits), group(TENSOR, range(first, first + size), sequence)]
        run.stall(rank, groups=groups)


@pytest.mark.parametrize(
    ("size", "others", "expected"),
    [(4, 8, [1]), (2, 8, [1]), (2, 7, [])],
    ids=["a majority", "a tie that the other groups break", "a tie"],
)
def test_ranks_that_wait_for_the_one_that_skipped_are_not_accused(make_run, size, others, expected):
    run = make_run(stages=1, dp=12)
    skip_in_first_group(run, size, others)
    assert run.suspects()[0] == expected


def test_a_rank_that_went_on_to_an_evaluations_next_transfer_has_skipped_the_collective(run):
    for rank in run.ranks:
        call(run, rank, "all_reduce", PIPELINE, 11, EVALUATE)
    run.stall(2, EVALUATE, RECEIVE)
    assert run.suspects() == ([2], "skipped_collective")


@pytest.mark.parametrize(("completed", "expected"), [(10, [0]), (None, [])], ids=["on", "off"])
def test_only_flight_recorder_shows_a_pipeline_collective_that_the_hosts_have_left(run, completed, expected):
    recorder = [{"group": PIPELINE, "enqueued": 11, "completed": completed}] if completed else []
    for rank in run.ranks:
        groups = [group("world", run.ranks, 10), group(PIPELINE, run.ranks, 11)]
        run.stall(rank, groups=groups, flight_recorder=recorder)
    call(run, 0, "barrier", "world", 11)
    assert run.suspects()[0] == expected


def test_a_lock_that_was_taken_after_the_stall_began_is_not_its_cause(run):
    for rank in run.ranks:
        run.stall(rank, *([] if rank == 0 else [FORWARD] if rank == 1 else [RECEIVE]))
    run.hold_lock(0, "query")
    assert run.suspects() == ([1], "waits_for_nobody")
