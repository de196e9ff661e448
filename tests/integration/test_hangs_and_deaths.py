"""Real `pretrain()` jobs that hang or die, and the rank that the report names."""

import functools
import math
import time

import pytest

from tests.support import browser
from tests.support.launch import start_pretrain
from tests.support.runs import report_json, report_text
from tests.support.simulated_cluster import HostPause, HungKernel, Job
from tests.support.simulated_cluster.layouts import TWO_CHUNKS

pytestmark = pytest.mark.slow

STALL = {"MINDSPEED_PERF_STALL_S": 0.4}
IN_CHROMIUM = ("host", 1, False)
THREE_STAGES = "--pipeline-model-parallel-size 3 --num-layers 6 --global-batch-size 6"


def health_when_hung(running, step):
    """Once every rank has stalled in that step, and has recorded its device."""
    running.wait_until_hung()
    time.sleep(STALL["MINDSPEED_PERF_STALL_S"])  # On a busy machine, a beat can be that of an earlier pause.
    for _ in range(300):
        time.sleep(0.2)
        if any(running.run.glob("*/*.jsonl")):
            health = report_json(running.run)["health"]
            settled = [one for one in health["groups"] if one["step"] == step and one["device"]]
            if sum(len(one["ranks"]) for one in settled) == running.job.ranks:
                return health
    pytest.fail(report_text(running.run))


@pytest.fixture(scope="module")
def hang(cluster, tmp_path_factory):
    """Gives the health of a job that hangs, and the page that was written while it hung."""

    @functools.lru_cache(maxsize=None)
    def run_until_hung(hung, stage, overlapped):
        # A step is written a little later, and the timeline needs one.
        step = 5 if (hung, stage, overlapped) == IN_CHROMIUM else 2
        fault = {
            "kernel": HungKernel(stage, step=step, microbatch=1),
            "host": HostPause(stage, math.inf, steps=[step], microbatch=1),
        }[hung]
        flags = f"{THREE_STAGES} {TWO_CHUNKS if overlapped else ''}"
        device = ("cuda", "npu")[(stage + overlapped) % 2]
        page = tmp_path_factory.mktemp("hang") / "page.html"
        with cluster.start(Job(3, flags, steps=step, device=device, faults=[fault], env=STALL)) as running:
            health = health_when_hung(running, step)
            report_text(running.run, "--html", page)
        return health, page

    return run_until_hung


@pytest.mark.parametrize("overlapped", [False, True], ids=["blocking", "overlapped"])
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize(("hung", "reason"), [("kernel", "device_stuck"), ("host", "waits_for_nobody")])
def test_a_hang_is_traced_to_its_rank(hang, hung, reason, stage, overlapped):
    health, _ = hang(hung, stage, overlapped)
    assert (health["suspect_ranks"], health["suspect_reason"]) == ([stage], reason)


def test_the_page_of_a_hang_leads_with_the_suspect_and_marks_it(hang):
    _, path = hang(*IN_CHROMIUM)
    with browser.chromium() as chromium:
        visit = browser.visit(chromium, path)
        page = visit.page
        assert page.inner_text("#verdict strong") == "DOWN"
        assert page.inner_text("#verdict p") == "The job stalled in step 5; the suspect is rank 1."
        assert page.inner_text("#verdict + #trouble p").startswith("Suspect: rank 1")
        assert "forward" in page.inner_text("#trouble pre")
        marked = [label for label in browser.labels(page, "timeline") if "\u25b2" in label]
        assert marked == ["\u25b2 Stage 1, rank 1"] and visit.complaints == []


SKIPPED_COLLECTIVE = """
    import torch
    from megatron.core import mpu
    def reduce_an_extra_loss(place):
        if place.phase == "after_step" and place.rank != 0:
            loss = torch.zeros(1, device={device!r})
            torch.distributed.all_reduce(loss, group=mpu.get_pipeline_model_parallel_group())
            loss.item()
    rank.on_entering.append(reduce_an_extra_loss)
    """


@pytest.mark.parametrize(("device", "name"), [("cpu", "an all-reduce"), ("cuda", "a collective")])
def test_the_rank_that_skipped_a_collective_is_the_suspect(cluster, device, name):
    """With a device's tensor, the hosts have left the call, and wait for its result."""
    job = Job(3, THREE_STAGES, steps=2, hook=SKIPPED_COLLECTIVE.format(device=device), env=STALL)
    with cluster.start(job) as running:
        health = health_when_hung(running, step=1)
        text = report_text(running.run)
    assert (health["suspect_ranks"], health["suspect_reason"]) == ([0], "skipped_collective")
    assert f"Ranks 1-2 wait in {name} of the pipeline group, which rank 0 has not entered" in text


@pytest.mark.parametrize(
    ("hook", "error"),
    [
        ("rank.on_model.append(lambda model: 1 / 0)", "ZeroDivisionError"),
        # Megatron answers this one with a `sys.exit()` of status 0.
        ("open('latest_checkpointed_iteration.txt', 'w').close()", "ValueError"),
    ],
    ids=["building the model", "loading a checkpoint"],
)
def test_a_crash_in_the_set_up_is_a_failure(cluster, hook, error):
    with cluster.start(Job(flags="--load .", hook=hook)) as running:
        running.wait()
    health = report_json(running.run)["health"]
    (group,) = health["groups"]
    assert (health["state"], health["suspect_ranks"]) == ("failed", [0])
    assert (group["step"], group["error"]) == (None, error)


EXIT_IN_STEP = """
import os, sys
from tests.jobs import pretrain_job
def forward_step(data_iterator, model):
    if (os.environ["RANK"], pretrain_job.finished_iterations()) == ("1", 2):
        sys.exit(3)
    return pretrain_job.train.forward_step(data_iterator, model)
pretrain_job.main(forward_step)
"""


def test_the_rank_that_exited_is_the_suspect_and_not_the_one_that_lost_it(tmp_path):
    """Under torchrun, since a simulated rank never loses a connection."""
    script = tmp_path / "job.py"
    script.write_text(EXIT_IN_STEP)
    with start_pretrain(tmp_path, script=script, env={"MINDSPEED_PERF_DIR": "run"}) as job:
        assert job.wait().returncode != 0
    health = report_json(tmp_path / "run")["health"]
    first = health["groups"][0]
    assert (health["state"], health["suspect_ranks"], first["step"]) == ("failed", [1], 3)
    assert (first["ended"]["how"], first["ended"]["status"]) == ("exit", 3)
