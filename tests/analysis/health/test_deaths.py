"""Who ended first and how, whether a job is alive, and the stalls that it recovered from."""

import os
import socket

import pytest

from mindspeed_perf.schema.stack_dumps import STACKS_SUFFIX
from tests.support.heartbeats import FORWARD, RECEIVE
from tests.support.runs import report_json

NOBODY = ([], None)


def sigterm(run, rank, at_s):
    run.beat(rank, FORWARD, at_s=at_s)
    run.terminate(rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda run: run.end(2, "exception", -10, error="ValueError"), "with ValueError"),
        (lambda run: run.end(2, "exit", -10, status=3), "by sys.exit with status 3"),
        (lambda run: run.end(2, "exit", -10, status=0), "by sys.exit with status 0"),
        (lambda run: run.end(2, "return", -10), "at the end of the script"),
        (lambda run: run.beat(2, FORWARD, at_s=-11, alive=False), "by vanishing"),
        (lambda run: sigterm(run, 2, -20), "by SIGTERM"),
    ],
)
def test_the_first_to_end_is_the_suspect_and_those_that_followed_are_not(run, die, words):
    die(run)
    run.lose_peer(1, at_s=-9.9)
    sigterm(run, 0, at_s=-11.5)  # Its last beat is older than the first death.
    run.beat(3, RECEIVE, at_s=20, alive=False)  # It ignored the launcher's SIGTERM, and was killed.
    assert run.suspects() == ([2], "ended_first")
    text = run.text()
    assert f"Suspect: rank 2 (node-000): ended first, {words}" in text and "No fault stands out" not in text


def test_a_later_error_is_no_cause_even_on_a_host_whose_clock_is_behind(make_run):
    run = make_run(ranks_per_host=2, clock_skew_s=-100)
    skew_s = run.job.clock_error_s(2)
    for rank in run.ranks:
        run.end(rank, "exception", 3 + (skew_s if rank >= 2 else 0), error="KeyError")
    run.end(1, "exception", 0, error="ValueError")
    assert skew_s < -60 and run.suspects() == ([1], "ended_first")


@pytest.mark.slow
@pytest.mark.parametrize(
    "die",
    [
        lambda run, rank: run.end(rank, "exception", rank / 10, error="ValueError"),
        lambda run, rank: run.lose_peer(rank, rank / 10),
        lambda run, rank: run.beat(rank, at_s=-100 + rank / 2, alive=False),
        lambda run, rank: sigterm(run, rank, rank / 2),
    ],
    ids=["one error", "the network", "SIGKILL", "SIGTERM"],
)
def test_ranks_that_end_alike_have_no_suspect(run, die):
    for rank in run.ranks:
        die(run, rank)
    assert run.suspects() == NOBODY and run.health()["state"] in ("failed", "stopped")


@pytest.mark.parametrize(("error", "expected"), [("ValueError", [0]), ("RuntimeError", [])])
def test_in_format_1_an_error_after_anothers_end_may_be_a_lost_peer(run, error, expected):
    for rank in run.ranks:
        run.beat(rank, at_s=-101, alive=False)
    run.add_line(0, type="error", error=error, step=6, time_s=run.now_s - 100)
    assert run.suspects()[0] == expected


@pytest.mark.parametrize("skew_s", [-3600, 3600])
@pytest.mark.parametrize(("alive", "state"), [(True, "running"), (False, "stopped")])
def test_where_clocks_disagree_only_an_advancing_heartbeat_is_alive(run, skew_s, alive, state):
    for rank in run.ranks:
        run.beat(rank, at_s=skew_s, alive=alive)
    assert run.health()["state"] == state and 0 < run.waited_s < 6


def test_an_old_beat_from_a_clock_that_was_ahead_is_not_alive(run):
    for rank in run.ranks:
        run.beat(rank, alive=False)
        os.utime(run.path(rank), (run.now_s - 3600,) * 2)
    assert run.health()["state"] == "stopped"


def test_nothing_is_waited_for_if_the_clocks_agree_or_the_job_has_ended(run):
    assert run.health()["state"] == "finished"
    for rank in run.ranks:
        run.beat(rank)
    assert run.health()["state"] == "running"
    for rank in run.ranks:
        sigterm(run, rank, at_s=-3600)
    run.end(0, "exit", -3600, status=1)
    assert (run.health()["state"], run.waited_s) == ("failed", 0)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="processes are looked up in /proc")
def test_a_job_in_a_container_with_this_hosts_name_is_alive(run):
    run.change_headers(lambda line: line.update(host=socket.gethostname(), pid=2**30))
    for rank in run.ranks:
        run.beat(rank)
    assert run.health()["state"] == "running"


def test_stalls_that_recovered_stay_in_the_history(run):
    for rank in run.ranks:
        run.add_line(rank, type="stall", step=2 + (rank > 0), quiet_s=600 + rank)
    run.add_line(1, type="stall", step=5, quiet_s=310)
    report = report_json("run")
    stalls = [(one["step"], one["ranks"], one["length_s"]) for one in report["job"]["stalls"]]
    assert stalls == [(2, [0, 1, 2, 3], 603), (5, [1], 310)] and report["health"]["state"] == "finished"
    assert "2 recovered; the longest took 10.1 min, in step 2" in run.text()


@pytest.mark.parametrize(
    ("delays_s", "copied", "expected"),
    [
        ((0.120, 0, 0.121, 0.124), False, [1]),
        ((0.120, 0, 0.121, 0.124), True, []),
        ((0.003, 0, 0.002, 0.001), False, []),
        ((0.1, 0, 0.2, 0.3), False, []),
    ],
    ids=["one rank first", "a copy of the folder", "all at once", "one after another"],
)
def test_the_stacks_files_times_tell_who_had_sigterm_before_the_launchers(run, delays_s, copied, expected):
    for rank, delay_s in enumerate(delays_s):
        sigterm(run, rank, at_s=-600 * copied)
        os.utime(run.path(rank, STACKS_SUFFIX), (run.now_s + delay_s,) * 2)
    assert run.suspects()[0] == expected
