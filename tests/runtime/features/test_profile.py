"""A rank's side of a request for a trace, with torch's real profiler on CPU."""

import json
import os
import sys
import time
import zipfile
from types import SimpleNamespace
from typing import Callable
from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.features.profile import inbox, profilers, requests
from mindspeed_perf.runtime.recording import writer
from mindspeed_perf.runtime.recording.naming import LaunchName
from mindspeed_perf.schema import profiles
from mindspeed_perf.schema.profiles import Request
from tests.support import internals
from tests.support.in_process import Trainer
from tests.support.runs import lines
from tests.support.simulated_device.real_npu import WHEELS


class Job:
    def __init__(self, folder, trainer):
        self.folder, self.trainer = folder, trainer
        self.traced = []
        trainer.in_forward = self._work
        self.run = trainer.run
        self.run(1)
        self.recorder = internals.recorder()

    def _work(self):
        torch.ones(2, 2) @ torch.ones(2, 2)
        if torch.autograd._profiler_enabled():
            self.traced.append(self.trainer.args.curr_iteration + 1)

    def ask(self, first_step, num_steps=2, ranks=(0,)):
        self.settle()
        request = Request(
            os.urandom(4).hex(), [self.recorder.writer.launch.name], ranks, first_step, num_steps
        )
        (self.folder / "draft").write_bytes(request.to_bytes())
        (self.folder / "draft").rename(self.folder / profiles.REQUEST_NAME)
        self.settle()

    def settle(self):
        """Until the writer's thread has gone round twice."""
        heartbeat, deadline_s = self.recorder._heartbeat, time.monotonic() + 60
        for _ in range(3):
            self.recorder.writer.beat_now()
            while heartbeat.has_news and time.monotonic() < deadline_s:
                time.sleep(0.002)

    @property
    def answer(self):
        return self.recorder._heartbeat.profile

    def marked_steps(self):
        perf.undo()
        return [line["step"] for line in lines(self.folder) if line.get("profiled")]


@pytest.fixture
def start(megatron, patch, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "_BATCH_S", 0.01)
    monkeypatch.setattr(profiles, "POLL_S", 0)
    # Searching the heap of a test process takes long.
    monkeypatch.setattr(profilers, "_instances", lambda kind: [])

    def start(settings=None, **arguments):
        patch(MINDSPEED_PERF_DIR=tmp_path / "run", **settings or {})
        sim = mock.Mock(busy_until_ms=0)
        return Job(tmp_path / "run", Trainer(sim, megatron, monkeypatch, microbatches=1, **arguments))

    return start


@pytest.mark.parametrize(
    ("first_step", "ranks", "traced", "marked"),
    [(4, [0], [4, 5], [4, 5, 6]), (4, [1], [], [4, 5, 6]), (0, [0], [2, 3], [2, 3, 4]), (0, [1], [], [2])],
    ids=["named", "not named", "late", "late and not named"],
)
def test_only_a_named_rank_traces_and_every_rank_marks_the_steps(start, first_step, ranks, traced, marked):
    job = start()
    job.ask(first_step, ranks=ranks)
    job.run(8)
    assert (job.traced, job.marked_steps()) == (traced, marked)
    traces = [json.loads(path.read_text()) for path in job.folder.glob("*/*.profile/*")]
    products = [sum(event["name"] == "aten::mm" for event in one["traceEvents"]) for one in traces]
    assert products == [2] * bool(traced)
    assert [(line["step"], line["steps"]) for line in lines(job.folder, "profile")] == [
        (step, 3) for step in traced[:1]
    ]


def test_a_withdrawn_request_is_forgotten(start):
    job = start()
    job.ask(4)
    job.run(1)
    assert job.answer.state == "waiting"
    (job.folder / profiles.REQUEST_NAME).unlink()
    job.settle()
    job.run(5)
    assert (job.answer.state, job.traced, job.marked_steps()) == ("ready", [], [])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"settings": {"MINDSPEED_PERF_PROFILE": 0}}, None),
        ({"profile": True}, "the job was started with --profile"),
    ],
)
def test_a_job_can_refuse_all_requests(start, options, reason):
    job = start(**options)
    job.ask(3)
    job.run(4)
    assert (job.answer.state, job.answer.reason, job.traced, job.marked_steps()) == ("off", reason, [], [])


@pytest.mark.parametrize("phase", ["evaluate", "save_checkpoint"])
def test_a_trace_ends_before_a_phase(start, phase):
    job = start()
    job.ask(2, num_steps=4)
    job.run(1)
    job.trainer.in_phase = torch.autograd._profiler_enabled
    assert getattr(job.trainer.module, phase)() is False
    assert (job.answer.state, job.answer.first_step, job.answer.last_step) == ("done", 2, 2)


def test_long_steps_shorten_a_trace(start, monkeypatch):
    monkeypatch.setattr(requests, "_LONGEST_TRACE_S", 0)
    job = start()
    job.ask(2, num_steps=4)
    job.run(4)
    assert job.traced == [2]


def test_the_jobs_own_profiler_comes_first(start):
    job, prepare = start(), torch.autograd.profiler.profile._prepare_trace
    job.ask(2, num_steps=4)
    job.run(1)
    with torch.profiler.profile() as own:
        assert job.answer.state == "done"
        job.ask(2)
        job.run(5)
    assert (job.answer.state, job.answer.reason) == ("refused", "the job is running a profiler of its own")
    assert sum(event.name == "aten::mm" for event in own.events()) == 5
    assert torch.autograd.profiler.profile._prepare_trace is prepare


def test_a_profiler_that_only_warms_up_counts_as_running():
    profiler = profilers.TorchProfiler("", 0, None, lambda: False)
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)):
        assert "of its own" in profiler.refusal()
    with torch.autograd.profiler.profile(enabled=False):
        assert profiler.refusal() is None


@pytest.mark.parametrize(("captured_step", "traced"), [(2, [3, 4]), (3, [2, 3])])
def test_a_trace_neither_starts_nor_stops_inside_a_capture(start, monkeypatch, captured_step, traced):
    job, wait = start(), mock.Mock()
    job.ask(2)
    for step in range(2, 7):
        wait.side_effect = RuntimeError("the capture is broken") if step == captured_step else None
        monkeypatch.setattr(device.current(), "is_capturing", lambda step=step: step == captured_step)
        monkeypatch.setattr(device.current(), "synchronize", wait)
        job.run(1)
    assert (job.traced, job.answer.state) == (traced, "done")


def test_the_jobs_error_passes_without_a_wait_and_the_job_may_go_on(start):
    job = start()
    job.ask(2, num_steps=1)
    job.trainer.in_forward = mock.Mock(side_effect=KeyError)
    with mock.patch.object(requests.device.Device, "synchronize") as synchronize:
        try:
            job.run(1)
        except KeyError:
            job.trainer.module.save_checkpoint()
    assert (synchronize.call_count, job.answer.state) == (1, "tracing")
    job.trainer.in_forward = lambda: None
    job.run(1)
    assert job.answer.state == "done" and not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(
    "target", [(profilers.TorchProfiler, "_start"), (torch.profiler.profile, "stop"), (inbox.Inbox, "_read")]
)
def test_an_error_of_ours_costs_one_warning_and_leaves_no_profiler(start, capsys, target):
    job = start()
    with mock.patch.object(*target, side_effect=ZeroDivisionError("ours")):
        job.ask(2)
        job.run(5)
    assert capsys.readouterr().err.count("profile turned off after an error") == 1
    assert (job.answer.state, job.answer.reason) == ("off", "ZeroDivisionError: ours")
    assert not torch.autograd._profiler_enabled() and not list(job.folder.glob("*/*.profile"))
    assert perf.status()["recording"]["state"] == "applied"


def test_a_nearly_full_disk_is_left_to_the_job(start, monkeypatch):
    job = start()
    monkeypatch.setattr(requests.shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    job.ask(2)
    job.run(3)
    assert (job.answer.state, job.traced) == ("refused", []) and "1 GiB free" in job.answer.reason


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "rank-00000").mkdir()
    (tmp_path / "rank-00000/now.heartbeat.json").touch()
    return LaunchName("now", str(tmp_path), "")


def written(**changes):
    return lambda path: path.write_bytes(Request("a", ["now"], [0], 5, 2)._replace(**changes).to_bytes())


def link_to_a_request(path):
    written()(path.with_name("elsewhere"))
    path.symlink_to("elsewhere")


BAD_REQUESTS = [
    (written(launches=["earlier"]), "stale, from another launch"),
    (lambda path: (written()(path), os.utime(path, (0, 0))), "stale, over 10 minutes old"),
    (written(ranks=list(range(9))), "`ranks`"),
    (written(ranks=[True]), "`ranks`"),
    (written(num_steps=6), "`num_steps`"),
    (written(first_step="5"), "`first_step`"),
    (written(id="../x"), "`id`"),
    (lambda path: path.write_bytes(b" " * 10**6), "over 4096 bytes"),
    (lambda path: path.write_bytes(b"[" * 4000), "not JSON"),
    (lambda path: path.write_bytes(b"\xff\x00\xfe"), "not JSON"),
    (lambda path: path.write_bytes(b"[]"), "not a JSON object"),
    (link_to_a_request, "not a plain file"),
    (os.mkfifo, "not a plain file"),
    (os.mkdir, "not a plain file"),
]


@pytest.mark.parametrize(("write", "cause"), BAD_REQUESTS, ids=[cause for _, cause in BAD_REQUESTS])
def test_a_bad_request_is_ignored_with_one_warning_for_the_job(
    launch, tmp_path, monkeypatch, capsys, write, cause
):
    monkeypatch.setattr(profiles, "POLL_S", 0)
    write(tmp_path / profiles.REQUEST_NAME)
    for box in [inbox.Inbox(0), inbox.Inbox(1)] * 2:
        box.look(launch)
        assert (box.request, box.error) == (None, None)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "is ignored" in warning and cause in warning


def test_a_rank_looks_every_ten_seconds_at_most(launch):
    box, looks_s = inbox.Inbox(0), []
    for now_s in range(35):
        with mock.patch.object(time, "monotonic", return_value=now_s), mock.patch.object(
            box, "_read"
        ) as read:
            box.look(launch)
        looks_s += [now_s] * read.call_count
    assert looks_s == [0, 10, 20, 30]


@pytest.mark.parametrize(("size", "kept"), [(1, [3, 4, 5, 6]), (2**29, [5, 6]), (2**31, [6])])
def test_old_traces_make_room(launch, tmp_path, size, kept):
    folders = [tmp_path / "rank-00000" / profiles.trace_folder_name("now", step) for step in range(7)]
    for step, folder in enumerate(folders):
        folder.mkdir()
        with open(folder / "trace", "wb") as sparse:
            sparse.truncate(size)
        os.utime(folder, (step, step))
    box = inbox.Inbox(0)
    box.has_new_trace = True
    box.look(launch)
    assert [step for step, folder in enumerate(folders) if folder.exists()] == kept


@pytest.mark.parametrize(
    ("cuda", "has_graphs", "own_choice", "at_stop"),
    [
        ("12.4", False, None, "1"),
        ("12.10", True, None, "1"),
        ("12.4", True, "0", "0"),
        ("12.4", True, None, None),
    ],
)
def test_cupti_is_torn_down_where_that_is_safe(monkeypatch, cuda, has_graphs, own_choice, at_stop):
    if own_choice:
        monkeypatch.setenv("TEARDOWN_CUPTI", own_choice)
    seen, made = [], mock.Mock()
    made.return_value.stop = lambda: seen.append(os.environ.get("TEARDOWN_CUPTI"))
    monkeypatch.setattr(torch.profiler, "profile", made)
    monkeypatch.setattr(profilers, "_instances", lambda kind: [])
    profiler = profilers.TorchProfiler("", 0, cuda, lambda: has_graphs)
    if at_stop is None:
        assert "CUDA graphs" in profiler.refusal()
        return
    assert profiler.refusal() is None
    profiler.start(end_trace=pytest.fail)
    profiler.stop_and_write()
    assert (seen, os.environ.get("TEARDOWN_CUPTI")) == ([at_stop], own_choice)
    assert torch.profiler.ProfilerActivity.CUDA in made.call_args.kwargs["activities"]


def test_a_graph_that_is_captured_during_a_trace_keeps_cupti_attached(monkeypatch):
    seen, made, graphs = [], mock.Mock(), []
    made.return_value.stop = lambda: seen.append(os.environ.get("TEARDOWN_CUPTI"))
    monkeypatch.setattr(torch.profiler, "profile", made)
    profiler = profilers.TorchProfiler("", 0, "12.4", lambda: bool(graphs))
    profiler.start(end_trace=pytest.fail)
    graphs.append("the first")
    profiler.stop_and_write()
    assert seen == [None]


def real_npu_profiler(version):
    """The release's own profiler.py, with everything that it imports replaced by mocks."""
    with zipfile.ZipFile(next((WHEELS / version).glob("*.whl"))) as wheel:
        source = wheel.read("torch_npu/profiler/profiler.py")
    imports = mock.MagicMock(no_exception_func=lambda: lambda function: function, Callable=Callable)
    builtins = {**vars(sys.modules["builtins"]), "__import__": lambda *names: imports}
    module = {"__builtins__": builtins, "__name__": "profiler"}
    exec(source, module)
    return SimpleNamespace(**{"ProfilerActivity": imports.ProfilerActivity, **module}), imports


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.1.0", "2.1.0.post6", "2.1.0.post17", "2.14.0"])
def test_torch_npu_never_parses_in_the_job_nor_waits_for_the_device_at_exit(monkeypatch, version):
    api, imports = real_npu_profiler(version)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(profiler=api))
    profiler = profilers.NpuProfiler("folder", 3)
    if version == "2.1.0":
        assert "would parse" in profiler.refusal()
        return
    transitions = imports.ProfActionController.return_value.transit_action
    profiler.start(end_trace=pytest.fail)
    assert "of its own" in profiler.refusal()
    imports.ProfPathCreator().init.assert_called_once_with(worker_name="rank-00003", dir_name="folder")
    finished = mock.Mock()
    profiler._profile.on_trace_ready(finished)
    assert (transitions.call_count, finished.mock_calls) == (1, [])
    profiler.discard(at_exit=True)
    getattr(profiler._profile, "__del__", bool)()
    assert transitions.call_count == 1
    profiler.start(end_trace=pytest.fail)
    profiler.stop_and_write()
    assert transitions.call_count == 3 and profiler.refusal() is None
