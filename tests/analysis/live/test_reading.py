"""What a refresh reads and keeps, and what it makes of files that are torn, replaced or gone."""

import builtins
import collections
import io
import shutil

import numpy as np
import pytest

from mindspeed_perf.analysis.live import sample
from mindspeed_perf.analysis.live.snapshot import Phase
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.analysis.sources import folders
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.analysis.verdict import State
from tests.analysis.live.conftest import assert_agrees_with_report
from tests.support.growing_run import GrowingRun
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, SlowRank, restarted, write_run

JOB = Job(dp=2, microbatches=4, steps=40)


@pytest.fixture
def read_bytes(monkeypatch):
    """By file that was opened for reading."""
    counts, real_open = collections.Counter(), builtins.open

    class Counted(io.FileIO):
        def readinto(self, buffer):
            count = super().readinto(buffer)
            counts[str(self.name)] += count
            return count

        read, readall = io.RawIOBase.read, io.RawIOBase.readall

    def counting_open(path, mode="r", buffering=-1, **options):
        if mode != "rb":
            return real_open(path, mode, buffering, **options)
        return io.BufferedReader(Counted(path), max(buffering, 4096)) if buffering else Counted(path)

    monkeypatch.setattr(builtins, "open", counting_open)
    return counts


@pytest.mark.slow
def test_a_refresh_reads_what_is_new_and_keeps_a_bounded_sample(tmp_path, monkeypatch, read_bytes):
    monkeypatch.setattr(sample, "_MOST_STEPS", 96)
    write_long_run(tmp_path / "whole", JOB.but(steps=300), 3000)
    growing, watcher = GrowingRun(tmp_path / "run", tmp_path / "whole"), Watcher([tmp_path / "run"])
    growing.advance_to(2700)
    watcher.refresh()
    last_rank = growing.step_file(3)
    for step in range(2730, 3001, 30):
        size = last_rank.stat().st_size
        growing.advance_to(step)
        read_bytes.clear()
        snapshot = watcher.refresh()
        assert (snapshot.last_step.number, snapshot.verdict.state) == (step, State.HEALTHY)
        assert 0 <= read_bytes[str(last_rank)] - (last_rank.stat().st_size - size) <= 200
        assert len(snapshot.run.launches[0].logs[3].file.held_steps) <= 100
    # One rank's lines stand for the job in the totals.
    assert read_bytes[str(growing.step_file(0))] < 3 * read_bytes[str(last_rank)] + 2**14
    assert [step.number for step in snapshot.history] == list(range(2761, 3001))
    assert_agrees_with_report(snapshot, tmp_path / "run")

    read_bytes.clear()
    assert watcher.refresh().diagnosis is snapshot.diagnosis
    assert len(read_bytes) == 2 * JOB.world_size and max(read_bytes.values()) <= 200


def test_old_steps_only_leave_the_sample():
    before = np.arange(0)
    for count in range(1, 20_000, 23):
        chosen = sample.lasting_sample(np.arange(count), 146)
        assert len(chosen) <= 146 and chosen[0] == 0 and chosen[-1] == count - 1
        assert np.isin(chosen[chosen < count - 23], before).all()
        assert np.diff(chosen).max(initial=0) <= count / 2
        before = chosen


@pytest.mark.slow
@pytest.mark.parametrize("format_version", [1, 2])
def test_lines_that_come_in_pieces_give_the_same_table(tmp_path, format_version):
    write_run(tmp_path, JOB.but(steps=12, format=format_version))
    contents = {path: path.read_bytes() for path in sorted(tmp_path.glob("*/*.steps.jsonl"))}
    whole, watcher = Run([tmp_path]).overview(), Watcher([tmp_path])
    for share in (0, 0.02, 0.41, 0.55, 0.56, 0.83, 0.99, 1):
        for path, content in contents.items():
            path.write_bytes(content[: int(share * len(content))])
        snapshot = watcher.refresh()
        assert snapshot.verdict.state in (State.INCONCLUSIVE, State.HEALTHY)
        assert (snapshot.phase is Phase.UNREADABLE) == (share < 0.4)
    for name, values in whole.table.items():
        np.testing.assert_array_equal(snapshot.run.table[name], values)
    assert snapshot.run.notes == []


def test_a_step_is_judged_once_all_ranks_have_written_it(tmp_path):
    growing, watcher = GrowingRun(tmp_path, JOB.but(forward_ms=200)), Watcher([tmp_path])
    growing.advance_to(15)
    growing.advance_to(20, ranks=[0, 1, 2])
    snapshot = watcher.refresh()
    assert (snapshot.last_step.number, snapshot.verdict.state) == (15, State.HEALTHY)
    growing.advance_to(40, ranks=[0, 1, 2])
    assert watcher.refresh().last_step.number == 40


@pytest.mark.slow
def test_a_folder_that_goes_away_is_inconclusive_and_recovers(tmp_path, clock):
    folder, job = tmp_path / "run", JOB.but(fault=SlowRank(1, 1.5))
    growing, watcher = GrowingRun(folder, job), Watcher([folder])
    growing.advance_to(20)
    growing.beat(time_s=1.0)
    growing.advance_to(20)
    assert watcher.refresh().verdict.state is State.DEGRADED
    folder.rename(tmp_path / "away")
    for _ in range(3):
        clock.now_s += 100
        snapshot = watcher.refresh()
        assert (snapshot.phase, snapshot.verdict.state) == (Phase.UNREADABLE, State.INCONCLUSIVE)
    assert (snapshot.phase_s, snapshot.last_step.number, snapshot.summary) == (200, 20, None)
    (tmp_path / "away").rename(folder)
    assert watcher.refresh().verdict.state is State.DEGRADED

    shutil.rmtree(folder)
    write_run(folder, JOB.but(steps=30, seed=1))  # With the same names, and longer.
    assert_agrees_with_report(watcher.refresh(), folder)


@pytest.mark.slow
def test_a_restart_is_followed(tmp_path):
    killed = JOB.but(steps=30, fault=SlowRank(1, 1.5))
    first, watcher = GrowingRun(tmp_path, killed), Watcher([tmp_path])
    first.advance_to(30)
    assert watcher.refresh().verdict.state is State.DEGRADED
    first.beat(state="failed")
    assert watcher.refresh().verdict.state is State.DOWN

    second = GrowingRun(tmp_path, restarted(killed, resume_after=20, fault=None, host_names={0: "spare"}))
    for ranks in ([2], None):
        second.advance_to(0, ranks)
        snapshot = watcher.refresh()
        assert (snapshot.phase, snapshot.summary.health.state) == (Phase.STARTUP, "running")
    second.advance_to(22)
    snapshot = watcher.refresh()
    assert (snapshot.history[-1].number, snapshot.verdict.state) == (22, State.INCONCLUSIVE)
    second.advance_to(40)
    snapshot = watcher.refresh()
    assert snapshot.verdict.state is State.HEALTHY
    assert_agrees_with_report(snapshot, tmp_path)


def test_span_files_may_be_rotated_away(tmp_path):
    growing, watcher = GrowingRun(tmp_path, JOB.but(segment_steps=10)), Watcher([tmp_path])
    growing.advance_to(12)
    for segment in range(3):
        assert watcher.refresh().verdict.state is State.HEALTHY
        rotated = list(tmp_path.glob(f"*/*.{segment + 1:06d}.spans"))
        assert len(rotated) == JOB.world_size
        for path in rotated:
            path.unlink()
        growing.advance_to(20 + 10 * segment)
    assert watcher.refresh().diagnosis.estimates_reliable


def test_only_folders_that_changed_are_listed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_COARSEST_CLOCK_S", -1)
    write_run(tmp_path, JOB.but(steps=2))
    known, listed, real_list = folders.KnownFolders(), [], folders._list
    for _ in range(2):
        folders.find_step_files([tmp_path], known)
    monkeypatch.setattr(folders, "_list", lambda *place: listed.append(place[0].name) or real_list(*place))
    (tmp_path / "rank-00002" / "later.steps.jsonl").touch()
    assert len(folders.find_step_files([tmp_path], known)[0]) == JOB.world_size + 1
    assert listed == ["rank-00002"]


def test_the_files_of_old_launches_are_left_alone(tmp_path, monkeypatch, read_bytes):
    monkeypatch.setattr(folders, "_COARSEST_CLOCK_S", -1)
    job = JOB.but(dp=1, steps=3)
    for _ in range(4):
        write_run(tmp_path, job)
        job = restarted(job)
    watcher = Watcher([tmp_path])
    for _ in range(3):
        read_bytes.clear()
        assert watcher.refresh().summary.job.launches == 4
    assert sum(path.endswith(".steps.jsonl") for path in read_bytes) == 2 * job.world_size


@pytest.mark.slow
def test_a_shift_between_distant_samples_is_found_from_few_lines(tmp_path, monkeypatch, read_bytes):
    def slow_down(rank, line):
        line["step_ms"] *= 1.3 if line["step"] >= 5003 else 1

    monkeypatch.setattr(sample, "_MOST_STEPS", 64)
    write_long_run(tmp_path, Job(stages=1, microbatches=2), 12_000, slow_down)
    run = Watcher([tmp_path]).refresh().run
    read_bytes.clear()
    assert run.exact_step(0, len(run.steps) - 1, rising=True) == 5003
    assert sum(read_bytes.values()) < next(tmp_path.glob("*/*.jsonl")).stat().st_size / 8
