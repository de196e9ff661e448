"""`verify` on real `pretrain()`."""

import json
from pathlib import Path

import pytest

from mindspeed_perf.demo import command
from tests.support import launch


@pytest.mark.slow
def test_real_pretrain_is_verified(tmp_path):
    flags = [*launch.TINY_MODEL_FLAGS, "--train-iters", "4", "--pipeline-model-parallel-size", "2"]
    words = ["-m", "mindspeed_perf", "verify", "--json", "--", *command.torchrun(flags, 2, cpu=True)]
    with launch.start_python(words, launch.DEFAULT_MEGATRON, {"TMPDIR": tmp_path}, cwd=tmp_path) as running:
        output = running.wait().check().output
    result = json.loads(output[output.index("{") :])
    assert result["losses"]["compared"] > 4 and result["losses"]["on_difference"] == 0
    assert result["step_time"]["lines"] == 2 and result["versions"]["Megatron"] == launch.DEFAULT_MEGATRON
    for rank in "01":
        assert {result["patches"][rank][name]["state"] for name in ("timers", "recording")} == {"applied"}
    assert list(tmp_path.glob("*/2-on/recording/rank-00001")) and not Path("mindspeed_perf_runs").exists()
