"""`profile` on real `pretrain()`."""

import json
import re

import pytest

from mindspeed_perf.cli import main
from mindspeed_perf.schema import profiles
from tests.support.launch import JOBS, pretrain, run_python, start_pretrain
from tests.support.runs import lines, report_json

pytestmark = pytest.mark.slow
FLAGS = "--train-iters 48"


def test_a_live_job_returns_a_trace_with_operators_and_keeps_its_losses(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(profiles, "POLL_S", 0.2)
    run = tmp_path / "my run"
    env = {"MINDSPEED_PERF_DIR": str(run)}
    with start_pretrain(tmp_path, FLAGS, script=JOBS / "profiled_job.py", env=env) as job:
        job.wait_for("microbatch-loss 5 ")
        status = main(["profile", str(run), "--ranks", "1"])
        (tmp_path / "hurry").touch()
        ours = job.wait().check()
    printed = capsys.readouterr()
    assert status == 0, printed
    first, last, path = re.search(r"^Rank 1, steps (\d+) to (\d+), .*iB: (.*)$", printed.out, re.M).groups()
    with open(path) as trace:
        names = [event.get("name") for event in json.load(trace)["traceEvents"]]
    assert names.count("aten::mm") > 8 and int(last) == int(first) + 1
    assert [one.parent.name for one in run.glob("*/*.profile")] == ["rank-00001"]
    assert not (run / profiles.REQUEST_NAME).exists() and "warning on rank" not in ours.output
    assert ours.losses == pretrain(tmp_path / "stock", FLAGS, patched=False).check().losses

    for rank in (0, 1):
        marked = [line["step"] for line in lines(run, rank=rank) if line.get("profiled")]
        assert marked == list(range(int(first), int(last) + 2))
    analysed = report_json(run)["analysed_steps"]
    assert analysed["count"] == 48 - analysed["warm_up_left_out"] - 3
    assert main(["profile", str(run), "--ranks", "0,1"]) == 2
    assert "rank 0: it has finished" in capsys.readouterr().err


def test_a_job_that_fails_inside_a_trace_keeps_its_error_and_its_exit_status(tmp_path):
    """torch crashes at exit if its profiler still runs."""
    code = """
        import glob, json, os, time, torch, mindspeed_perf.patch
        from mindspeed_perf.schema import profiles
        profiles.POLL_S = 0
        for step in range(1, 2000):
            with mindspeed_perf.record_step(step):
                if torch.autograd._profiler_enabled():
                    raise KeyError("the job's own")
                time.sleep(0.02)
            for path in glob.glob("run/*/*.steps.jsonl") * (not os.path.exists("run/profile-request.json")):
                launch = os.path.basename(path)[: -len(".steps.jsonl")]
                with open("run/profile-request.json", "wb") as file:
                    file.write(profiles.Request("a", [launch], [0], 1, 2).to_bytes())
    """
    result = run_python(code, env={"MINDSPEED_PERF_DIR": "run"}, cwd=tmp_path)
    assert result.returncode == 1 and 'KeyError: "the job\'s own"' in result.output
    assert not list(tmp_path.glob("run/*/*.profile"))
