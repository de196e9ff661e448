"""A slow logger, a slow upload and slow saves, in one launch of real `pretrain()` in CPU mode."""

import pytest

from tests.support.launch import ROOT, pretrain
from tests.support.runs import report_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report_on(tmp_path_factory):
    home = tmp_path_factory.mktemp("slow_hosts")
    flags = (
        "--pipeline-model-parallel-size 1 --train-iters 27 --save saved --save-interval 3 --ckpt-format torch"
    )
    script = ROOT / "tests" / "jobs" / "slow_host_job.py"
    pretrain(home, flags, script=script, env={"MINDSPEED_PERF_DIR": home / "run"}).check()

    def report(steps):
        found = report_json(home / "run", "--steps", steps)
        assert found["verdict"] == "degraded" and found["time_fractions"]["unexplained"] < 0.05
        return found["findings"][0]

    return report


def test_a_logger_that_blocks_is_host_work_on_its_rank(report_on):
    finding = report_on("4:10")
    assert (finding["cause"], finding["ranks"], finding["figures"]["timer"]) == ("host_work", [1], None)


def test_a_slow_upload_is_named_by_its_timer(report_on):
    finding = report_on("12:20")
    assert (finding["cause"], finding["ranks"], finding["figures"]["timer"]) == (
        "host_work",
        [0, 1],
        "my_upload",
    )
    assert 12 <= finding["first_step"] <= 15 and finding["last_step"] is None


def test_slow_saves_come_first_with_flags_for_this_format(report_on):
    finding = report_on("21:27")
    assert finding["cause"] == "checkpoint"
    assert " ".join(finding["flags"]).startswith(
        "--async-save --use-persistent-ckpt-worker --ckpt-format torch_dist"
    )
