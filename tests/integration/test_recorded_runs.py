"""Real jobs in CPU mode that hang, are killed, restart, span two nodes or use megatron.core alone."""

import os
import re
import signal
import time

import numpy as np
import pytest

from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.schema.spans import SpanKind
from tests.support.launch import JOBS, free_port, pretrain, start_pretrain, torchrun
from tests.support.runs import lines, load_run, report_json, report_text, spans_of, timeline

pytestmark = pytest.mark.slow
JOB = JOBS / "status_job.py"


def test_a_hang_is_named_live_and_after_a_kill_and_the_restart_is_the_same_job(tmp_path):
    flags = "--train-iters 10 --save ckpt --load ckpt --save-interval 4 --ckpt-format torch"
    env = {"HANG": "1 8", "MINDSPEED_PERF_STALL_S": "1"}
    with start_pretrain(tmp_path, flags, script=JOB, env=env) as job:
        folder = job.wait_for(r"run directory (.*)")[1]
        job.wait_for(r"iteration +7/")
        for _ in range(600):
            groups = report_json(folder)["health"]["groups"]
            if [(group["state"], group["step"]) for group in groups] == [("stalled", 8)] * 2:
                break
            time.sleep(0.1)
        live = report_text(folder)
        for pid in job.worker_pids().values():
            os.kill(pid, signal.SIGKILL)
        job.wait()
    for text, state in ((live, "stalled"), (report_text(folder), "stopped")):
        culprit, victim = (line for line in text.splitlines() if re.match(r"Rank \d \(", line))
        assert (
            culprit.startswith("Rank 1 ")
            and f"{state} in step 8, in forward-compute (microbatch 0)" in culprit
        )
        assert "Suspect: rank 1 " in text and "forward-send" in victim and "hang_in_the_loader" in text

    before = {path: path.read_bytes() for path in tmp_path.glob("mindspeed_perf_runs/*/*/*")}
    pretrain(tmp_path, flags).check()
    assert sum(path.suffix == ".jsonl" for path in before) == 2
    assert all(path.read_bytes() == content for path, content in before.items())
    report = report_json(folder)
    assert (report["steps"], report["health"]["state"], report["health"]["groups"]) == (10, "finished", [])
    history = report["job"]
    assert (history["launches"], history["redone_steps"], history["checkpoints"]) == (2, 3, 3)
    assert history["downtime_s"] > 0 and history["checkpoint_s"] > 0


def test_two_nodes_with_skewed_clocks_and_their_own_disks_give_one_causal_timeline(tmp_path):
    def node(index, skew_s):
        options = {"nproc": 1, "nnodes": 2, "node_rank": index, "port": port}
        return start_pretrain(tmp_path / str(index), script=JOB, env={"CLOCK_SKEW_S": skew_s}, **options)

    port = free_port()
    with node(0, 0) as first, node(1, -7.5) as second:
        first.wait().check(), second.wait().check()
    folders = [next((tmp_path / str(index) / "mindspeed_perf_runs").iterdir()) for index in (0, 1)]
    assert folders[0].name == folders[1].name
    assert report_json(folders[1])["missing_ranks"] == [0]
    run = load_run(folders)
    assert np.median(np.diff(run.table["start_s"])) < -6 and len(run.launches) == 1
    for row in range(6):
        step = load_timeline(run, row)
        for kind, earlier, later in ((SpanKind.FORWARD, 0, 1), (SpanKind.BACKWARD, 1, 0)):
            chosen = step.spans["kind"] == kind
            ends, starts = (
                step.end_ms[chosen & (step.column == earlier)],
                step.start_ms[chosen & (step.column == later)],
            )
            assert len(ends) == 4 and np.all(ends <= starts)


def test_a_loop_on_megatron_core_alone_is_recorded(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import mindspeed_perf\n"
        "from tests.jobs import core_loop_job as job\n"
        "choose, calls = job.get_forward_backward_func, []\n"
        "def marked_from_the_fourth(**options):\n"
        "    calls.append(1)\n"
        "    if len(calls) < 4:\n"
        "        return choose()(**options)\n"
        "    with mindspeed_perf.record_step(100 + len(calls)) as step:\n"
        "        step.loss = 1.5\n"
        "        losses = choose()(**options)\n"
        "    assert options['model'].config.timers is None\n"
        "    return losses\n"
        "job.get_forward_backward_func = lambda: marked_from_the_fourth\n"
        "job.main()\n"
    )
    run = torchrun(script, env={"MINDSPEED_PERF_DIR": tmp_path / "run"}).check()
    assert "the loss fell" in run.output and "warning on rank" not in run.output
    steps = [(line["step"], line["loss"]) for line in lines(tmp_path / "run", rank=1)]
    assert steps == [(1, None), (2, None), (3, None), (104, 1.5), (105, 1.5)]
    header = lines(tmp_path / "run", "run")[-1]
    assert [header["model"][name] for name in ("num_layers", "kv_channels", "num_experts")] == [2, 8, 0]
    assert header["arguments"]["bias_dropout_fusion"] is False
    for number in (1, 105):
        step = timeline(tmp_path / "run", number)
        assert len(spans_of(step, SpanKind.BACKWARD, rank=1)) == 2 and len(step.messages.forward) == 4
