import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest

from mindspeed_perf.analysis import parallel, timeline
from mindspeed_perf.analysis.simulation import recorded
from mindspeed_perf.analysis.sources import run as run_module
from tests.support.runs import report_json
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, SlowRank

forks = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
ITEMS = list(range(100))


@pytest.fixture(autouse=True)
def two_cores_and_one_thread(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # The test runner may have its own.
    earlier = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= earlier


def with_pids(batch):
    return [(item, os.getpid()) for item in batch]


def pids(work=with_pids, is_much=True):
    items, found = zip(*parallel.in_processes(work, ITEMS, is_much))
    assert list(items) == ITEMS
    return set(found)


@forks
def test_much_work_goes_to_other_processes():
    assert len(pids() - {os.getpid()}) == 2
    assert pids(is_much=False) == {os.getpid()}


def test_a_process_with_other_threads_is_not_forked(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert pids() == {os.getpid()}


@forks
def test_the_work_is_done_where_no_process_can_start(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert pids() == {os.getpid()}


@forks
def test_the_work_of_a_worker_that_dies_is_done_again():
    parent = os.getpid()

    def work(batch):
        if 50 in batch and os.getpid() != parent:
            os._exit(9)
        return with_pids(batch)

    assert parent in pids(work)


def test_an_error_is_raised_once_and_here(capfd):
    def work(batch):
        return [1 / (item - 50) for item in batch]

    with pytest.raises(ZeroDivisionError):
        list(parallel.in_processes(work, ITEMS, is_much=True))
    assert capfd.readouterr().err == ""


def test_workers_end_when_their_results_are_no_longer_wanted():
    results = parallel.in_processes(lambda batch: [bytes(2**20) for _ in batch], ITEMS, is_much=True)
    next(results)
    results.close()


def test_threads_keep_the_order_and_numpys_error_handling():
    with np.errstate(divide="raise"):
        results = list(parallel.in_threads(lambda item: (item, np.geterr()["divide"]), ITEMS, is_much=True))
    assert results == [(item, "raise") for item in ITEMS]


@pytest.mark.slow
def test_a_report_is_the_same_on_several_cores(tmp_path, monkeypatch):
    write_long_run(tmp_path, Job(stages=2, dp=3, steps=8, fault=SlowRank(rank=4)), 300)
    files = sorted(tmp_path.glob("*/*.jsonl"))
    files[0].write_text("no header\n")
    expected = report_json(tmp_path)
    # An edit that only reading the line shows, so that a worker meets a stale index.
    files[1].write_bytes(files[1].read_bytes().replace(b'"step":200,', b'"step":199,'))
    os.utime(next(files[1].parent.glob("*.index")))
    with monkeypatch.context() as patch:
        patch.setattr(run_module, "_MANY_FILES", 0)
        patch.setattr(run_module, "_MANY_LINES", 0)
        patch.setattr(recorded, "_MANY_SPANS", 0)
        patch.setattr(timeline, "_MANY_READS", 0)
        spread = report_json(tmp_path)
    assert expected != spread == report_json(tmp_path)


@pytest.mark.parametrize("count", [0, 1, 101])
def test_rows_taken_by_threads_are_those_of_plain_indexing(monkeypatch, count):
    monkeypatch.setattr(parallel, "_MANY_VALUES", 0)
    values = np.arange(300, dtype=np.float32).reshape(100, 3)
    rows = np.random.default_rng(0).integers(100, size=count)
    taken = parallel.take_rows(values, rows)
    assert taken.dtype == values.dtype and np.array_equal(taken, values[rows])
