import pytest

from mindspeed_perf.analysis.live.watcher import Watcher
from tests.support.synthetic_job import DataWait, Job, SlowRank, When, write_run

HOSTILE = "[red]<b>\x1b[2J\nDOWN:"
JOB = Job(stages=1, dp=4, microbatches=2, steps=30, arguments={"train_iters": 500}, host_names={0: HOSTILE})


def snapshot_of(folder, job):
    write_run(folder, job)
    return Watcher([folder]).refresh()


@pytest.fixture(scope="package")
def healthy(tmp_path_factory):
    return snapshot_of(tmp_path_factory.mktemp("healthy"), JOB)


@pytest.fixture(scope="package")
def degraded(tmp_path_factory):
    faults = (SlowRank(3, 2.0, when=When(12)), DataWait((0,), 25))
    return snapshot_of(tmp_path_factory.mktemp("degraded"), JOB.but(fault=faults))


@pytest.fixture
def waiting():
    return Watcher(["absent"]).refresh()
