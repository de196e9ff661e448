"""Real `pretrain()` jobs that hang or die, and the rank that the report names."""

import math
import time

import pytest

from tests.support.launch import start_pretrain
from tests.support.runs import report_json, report_text
from tests.support.simulated_cluster import HostPause, HungKernel, Job
from tests.support.simulated_cluster.layouts import TWO_CHUNKS

pytestmark = pytest.mark.slow

STALL = {"MINDSPEED_PERF_STALL_S": 1}
THREE_STAGES = "--pipeline-model-parallel-size 3 --num-layers 6 --global-batch-size 12"
PRELUDE = """
import os, sys, torch
from tests.jobs import pretrain_job
from megatron.training import training
RANK = int(os.environ["RANK"])
"""


def settled_health(folder, ranks, step, key):
    """Once every rank has stalled in that step and has recorded `key`, which the first beat lacks."""
    for _ in range(300):
        time.sleep(0.2)
        if any(folder.glob("*/*.jsonl")):
            health = report_json(folder)["health"]
            stalled = [one for one in health["groups"] if (one["state"], one["step"]) == ("stalled", step)]
            if sum(len(one["ranks"]) for one in stalled) == ranks and all(
                f'"{key}":' in path.read_text() for path in folder.glob("*/*.heartbeat.json")
            ):
                return report_json(folder)["health"]
    pytest.fail(report_text(folder))


@pytest.mark.parametrize(
    ("fault", "overlapped", "device", "reason"),
    [
        (HungKernel(0, step=2, microbatch=1), True, "cuda", "device_stuck"),
        (HungKernel(1, step=2, microbatch=1), False, "npu", "device_stuck"),
        (HostPause(1, math.inf, steps=[2], microbatch=1), True, "npu", "waits_for_nobody"),
        (HostPause(2, math.inf, steps=[2], microbatch=1), False, "cuda", "waits_for_nobody"),
    ],
    ids=["kernel, first, overlapped", "kernel, middle", "host, middle, overlapped", "host, last"],
)
def test_a_hang_is_traced_to_its_rank(cluster, fault, overlapped, device, reason):
    flags = f"{THREE_STAGES} {TWO_CHUNKS if overlapped else ''}"
    with cluster.start(Job(3, flags, steps=3, device=device, faults=[fault], env=STALL)) as running:
        running.wait_until_hung()
        health = settled_health(running.run, ranks=3, step=2, key="device")
    assert (health["suspect_ranks"], health["suspect_reason"]) == ([fault.rank], reason)


def start(tmp_path, code, nproc, **env):
    script = tmp_path / "job.py"
    script.write_text(PRELUDE + code)
    return start_pretrain(tmp_path, nproc=nproc, script=script, env={"MINDSPEED_PERF_DIR": "run", **env})


SKIPPED_COLLECTIVE = """
from megatron.core import mpu
log = training.training_log
def log_an_extra_loss(*args, **options):
    if RANK == 0:
        print("skipped")
    else:
        torch.distributed.all_reduce(torch.zeros(4), group=mpu.get_pipeline_model_parallel_group())
    return log(*args, **options)
training.training_log = log_an_extra_loss
pretrain_job.main()
"""
EXIT_IN_STEP = """
def forward_step(data_iterator, model):
    if (RANK, pretrain_job.finished_iterations()) == (1, 2):
        sys.exit(3)
    return pretrain_job.train.forward_step(data_iterator, model)
pretrain_job.main(forward_step)
"""
CRASH_IN_SET_UP = """
training.get_model = lambda *args, **options: 1 / 0
pretrain_job.main()
"""


def test_the_rank_that_skipped_a_collective_is_the_suspect(tmp_path):
    with start(tmp_path, SKIPPED_COLLECTIVE, nproc=4, **STALL) as job:
        job.wait_for("skipped")
        health = settled_health(tmp_path / "run", ranks=4, step=1, key="groups")
        text = report_text(tmp_path / "run")
    assert health["suspect_ranks"] == [0] and text.count("in log_an_extra_loss") >= 1
    assert "Ranks 1-3 wait in an all-reduce of the pipeline group, which rank 0 has not entered" in text


def test_the_rank_that_exited_is_the_suspect_and_not_the_one_that_lost_it(tmp_path):
    with start(tmp_path, EXIT_IN_STEP, nproc=2) as job:
        assert job.wait().returncode != 0
    health = report_json(tmp_path / "run")["health"]
    first = health["groups"][0]
    assert (health["state"], health["suspect_ranks"], first["step"]) == ("failed", [1], 3)
    assert (first["ended"]["how"], first["ended"]["status"]) == ("exit", 3)


def test_a_crash_in_the_set_up_is_a_failure(tmp_path):
    with start(tmp_path, CRASH_IN_SET_UP, nproc=1) as job:
        assert job.wait().returncode != 0
    health = report_json(tmp_path / "run")["health"]
    (group,) = health["groups"]
    assert (health["state"], health["suspect_ranks"]) == ("failed", [0])
    assert (group["step"], group["error"]) == (None, "ZeroDivisionError")
