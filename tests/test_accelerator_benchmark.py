"""The script for GPU machines, run without one."""

import os
import sys

import pytest

from mindspeed_perf.verify import processes
from tests.support import launch


def gpu_checks(tmp_path, *words, **variables):
    lines = []
    env = launch.environment(env={"PYTHON": sys.executable, "TMPDIR": tmp_path, **variables})
    script = os.fspath(launch.ROOT / "scripts" / "gpu_checks.sh")
    status = processes.run([script, *words], env, tmp_path / "log", lines.append, launch.TIMEOUT_S)
    return status, "\n".join(filter(None, lines))


@pytest.mark.slow
def test_every_row_is_measured_and_none_is_given_as_a_gpus(tmp_path):
    status, output = gpu_checks(tmp_path, "--cpu", "--rounds", "1", "--steps", "4")
    assert status == 0, output
    assert all("not a GPU]" in line for line in output.splitlines()) and "target" not in output
    assert " passed" in output and output.count("event timers, ") == 3
    assert "cleaning off: survived 0 of 1" in output and "cleaning auto: survived 1 of 1" in output
    for variant in ("recording on, level 0", "stock timers, level 2", "torch.profiler"):
        assert f"pretrain(), {variant}: " in output


@pytest.mark.slow
def test_it_refuses_to_run_without_a_gpu(tmp_path):
    status, output = gpu_checks(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 2 and "no CUDA GPU" in output


@pytest.mark.parametrize("variable", ["PYTHON", "MEGATRON"])
def test_it_says_what_is_missing(tmp_path, variable):
    status, output = gpu_checks(tmp_path, **{variable: tmp_path / "absent"})
    assert status == 2 and variable in output
