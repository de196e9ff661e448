"""`profile` against a job whose heartbeats are written by hand. Its waits take no time."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from mindspeed_perf.analysis.profiling import job as following
from mindspeed_perf.cli import main
from mindspeed_perf.schema import profiles
from tests.support.heartbeats import HandWrittenRun, stack
from tests.support.run_edits import edit_lines

REQUEST = Path("run") / profiles.REQUEST_NAME


class Job(HandWrittenRun):
    """A step takes a second. `behave(rank, request)` gives the keys of a beat, or None for no beat."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.clock_s, self.requests = 0.0, []
        self.behave = self.trace
        clock = SimpleNamespace(monotonic=lambda: self.clock_s, sleep=self._pass_time)
        monkeypatch.setattr(following, "time", clock)
        edit_lines(Path("run"), "step", lambda line: line.update(step_ms=1000))

    def trace(self, rank, request):
        if request is None or rank not in request.ranks:
            return {}
        folder = self.path(rank).with_name(profiles.trace_folder_name("launch", request.first_step))
        folder.mkdir(exist_ok=True)
        (folder / "trace.json").write_text("{}")
        steps = request.first_step, request.first_step + request.num_steps - 1
        return {"profile": profiles.Answer("done", request.id, None, folder.name, *steps, 1.5).to_json()}

    def _pass_time(self, seconds):
        self.clock_s += 1 if seconds else 0
        assert self.clock_s < 400, "it would wait for ever"
        request = None
        if seconds and REQUEST.is_file() and REQUEST.stat().st_size > 20:
            request = profiles.read_request(REQUEST)
            self.requests.append(request)
        for rank in self.ranks:
            keys = self.behave(rank, request)
            if keys is not None:
                usual = {
                    "beat": int(self.clock_s),
                    "step": 6 + int(self.clock_s),
                    "profile": {"state": "ready"},
                }
                self.beat(rank, **{**usual, "beat_end": usual["beat"], **keys})

    def profile(self, ranks="1,3", *more):
        self._pass_time(0)
        return main(["profile", "run", "--ranks", ranks, *more])


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_it_names_steps_that_all_ranks_hear_of_in_time_and_prints_the_files(job, capsys):
    assert job.profile("3, 1", "--num-steps", "3") == 0
    request, printed = job.requests[0], capsys.readouterr().out
    assert (request.ranks, request.first_step, request.num_steps) == ([1, 3], 21, 3) and not REQUEST.exists()
    assert "Rank 3, steps 21 to 23, 0.0 KiB: run/rank-00003/launch.step-21.profile/trace.json" in printed
    assert "will pause" in printed and "was 1.5 s" in printed


def test_it_avoids_checkpoints_and_steps_beyond_the_end(job, capsys):
    job.change_headers(lambda line: line["arguments"].update(save_interval=11, train_iters=24))
    assert job.profile() == 0 and job.requests[0].first_step == 23
    assert job.profile("1", "--num-steps", "5") == 2 and "the job ends at step 24" in capsys.readouterr().err


def answering(state, reason=None):
    return lambda request: {"profile": {"state": state, "request": request and request.id, "reason": reason}}


TROUBLE = {
    "it has finished": lambda request: {"state": "finished"},
    "it has failed": lambda request: {"state": "failed"},
    "an older release": lambda request: {"profile": None},
    "MINDSPEED_PERF_PROFILE=0": answering("off"),
    "started with --profile": answering("off", "the job was started with --profile"),
    "it is stalled": lambda request: {"stack": stack("wait"), "quiet_s": 130},
}
LATER_TROUBLE = {
    "it refused, because of this": answering("refused", "of this"),
    "its heartbeat has stopped": lambda request: None,
    "it did not see the request": lambda request: {},
    "left no trace": answering("done"),
    "removed or replaced": lambda request: REQUEST.unlink(),
}


@pytest.mark.parametrize("cause", TROUBLE)
def test_a_job_that_cannot_answer_is_not_asked(job, capsys, cause):
    job.behave = lambda rank, request: TROUBLE[cause](request)
    assert job.profile() == 2 and cause in capsys.readouterr().err and not job.requests


def test_a_dead_job_is_not_asked(job, capsys):
    job.behave = lambda rank, request: None
    for rank in job.ranks:
        job.beat(rank, at_s=-3600, alive=False, profiled=True, profile={"state": "tracing"})
    assert job.profile() == 2 and "heartbeat has stopped" in capsys.readouterr().err and job.clock_s == 0


@pytest.mark.parametrize("cause", [*TROUBLE, *LATER_TROUBLE])
def test_a_rank_that_lets_it_down_is_named_and_the_other_trace_is_kept(job, capsys, cause):
    trouble = {**TROUBLE, **LATER_TROUBLE}[cause]
    job.behave = lambda rank, request: trouble(request) if request and rank == 3 else job.trace(rank, request)
    assert job.profile() == 2 and not REQUEST.exists()
    printed = capsys.readouterr()
    assert "Rank 1, steps" in printed.out and "no trace of rank 3" in printed.err and cause in printed.err


def test_ctrl_c_withdraws_the_request(job, capsys):
    def interrupt(rank, request):
        if request is not None:
            raise KeyboardInterrupt
        return {}

    job.behave = interrupt
    assert job.profile() == 130 and "withdrawn" in capsys.readouterr().err and not REQUEST.exists()


def test_a_second_request_leaves_the_first_alone(job, capsys):
    first = profiles.Request("first", [job.job.launch], [0], 30, 2).to_bytes()
    REQUEST.write_bytes(first)
    assert job.profile() == 2 and "another request is waiting" in capsys.readouterr().err
    assert REQUEST.read_bytes() == first


@pytest.mark.parametrize("leftover", ["another launch", "past steps", "damaged", "pipe", "link"])
def test_a_leftover_is_replaced(job, leftover):
    job.clock_s = 100
    Path("precious").write_text("mine")
    {
        "another launch": lambda: REQUEST.write_bytes(profiles.Request("a", ["b"], [0], 900, 2).to_bytes()),
        "past steps": lambda: REQUEST.write_bytes(
            profiles.Request("a", [job.job.launch], [0], 9, 2).to_bytes()
        ),
        "damaged": lambda: REQUEST.write_text("{"),
        "pipe": lambda: os.mkfifo(REQUEST),
        "link": lambda: REQUEST.symlink_to("../precious"),
    }[leftover]()
    assert job.profile() == 0 and not os.path.lexists(REQUEST) and Path("precious").read_text() == "mine"


@pytest.mark.parametrize(
    "words",
    [
        "--ranks 0-8",
        "--ranks 0-999999999",
        "--ranks a",
        "--ranks 3-1",
        "--ranks ,",
        "--ranks 1 --num-steps 6",
    ],
)
def test_bad_options_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        main(["profile", "run", *words.split()])


def test_a_rank_that_the_job_lacks_is_named(job, capsys):
    assert job.profile("1,4") == 2 and "no rank 4: its highest is 3" in capsys.readouterr().err
