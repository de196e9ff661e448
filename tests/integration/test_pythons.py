"""The oldest and newest Pythons. `scripts/test.sh --all-pythons` adds those with a real torch."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.environments import declared, run
from tests.support.launch import JOBS, ROOT, free_port, megatron_path
from tests.support.runs import lines

pytestmark = pytest.mark.slow

TRAINING_SIDE = ["tests/runtime", "tests/toolbox"]
# They expect Megatron 0.17.1 by name, or a call that came after torch 2.1.
NOT_FOR_OLD_STACKS = [
    "rank_0_prints_one_line",
    "an_unknown_label_names",
    "apples_gpu",
    "other_loops",
    "backend_splits",
]


def find_python38():
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for candidate in filter(None, [shutil.which("python3.8"), *pyenv.glob("versions/3.8*/bin/python")]):
        # A pyenv shim is on PATH even where it cannot run, and Debian packs ensurepip apart.
        if subprocess.run([candidate, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return candidate
    pytest.skip("no Python 3.8 that can make a virtual environment is on PATH or in pyenv")


def test_python_38_trains_with_only_wrapt_and_reports_with_its_own_libraries(tmp_path):
    run(find_python38(), "-m", "venv", "py38", cwd=tmp_path)
    python, folder = tmp_path / "py38/bin/python", tmp_path / "run"
    install = (python, "-m", "pip", "install", "--only-binary=:all:", "--no-compile")
    run(*install, declared()["wrapt"])

    paths, env = [megatron_path("0.8.0"), ROOT], {"MINDSPEED_PERF_DIR": folder}
    facts = json.loads(run(python, JOBS / "bare_python_job.py", paths=paths, env=env).rpartition("facts ")[2])
    status = facts.pop("status")
    assert facts == {
        "python": [3, 8],
        "calculator": "megatron.core.num_microbatches_calculator",
        "forward_s": pytest.approx(6 * 4 * 0.01),
        "block_ms": 7,
        "synchronisations": 0,
        "automatic_gc": False,
        "bound": True,
        "core_list": [0, 1, 2, 5],
    }
    assert {feature["state"] for feature in status.values()} == {"applied"}, status
    assert status["memory"]["counters"]["freed_bytes"] == 6 * 8 * 2**28
    assert status["gc"]["counters"]["collections"] >= 3

    run(*install, *declared("report").values())
    command = (python, "-m", "mindspeed_perf")
    assert json.loads(run(*command, "report", folder, "--json", paths=[ROOT]))["ranks"] == 1
    sample = ROOT / "tests/samples/format-1"
    assert "2 ranks on cpu" in run(*command, "report", sample, "--html", "page.html", paths=[ROOT])
    assert "<canvas" in (tmp_path / "page.html").read_text()
    assert run(*command, "compare", sample, sample, paths=[ROOT])


def built_python(version):
    if not os.environ.get("TEST_ALL_PYTHONS"):
        pytest.skip(f"scripts/test.sh --all-pythons builds Python {version} with torch, and runs this")
    return ROOT / ".cache/python" / version / "bin/python"


def run_tests(python, *arguments):
    output = run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, cwd=ROOT, timeout=400)
    assert " passed" in output.splitlines()[-1]


@pytest.mark.parametrize("megatron", ["0.6.0", "0.8.0"])
def test_the_training_side_on_python_38_with_torch_21(megatron):
    python = built_python("3.8")
    assert run(python, "-c", "import torch; print(torch.__version__)").startswith("2.1.")
    files = TRAINING_SIDE if megatron == "0.8.0" else TRAINING_SIDE[:2]  # The calculator and the timers.
    chosen = ("-m", "not slow", "-k", " and ".join(f"not {name}" for name in NOT_FOR_OLD_STACKS))
    run_tests(python, "-p", "tests.jobs.old_gloo", f"--megatron={megatron}", *chosen, *files)


def test_two_stages_of_megatron_core_train_on_python_38_with_torch_21(tmp_path):
    output = run(
        *(built_python("3.8"), "-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--master-addr", "127.0.0.1", "--master-port", free_port()),
        *("-m", "mindspeed_perf", "run", "--cpu", JOBS / "core_loop_job.py"),
        paths=[megatron_path("0.8.0"), ROOT],
        env={"MINDSPEED_PERF_DIR": tmp_path / "run"},
    )
    assert "the loss fell on gloo" in output
    assert [len(lines(tmp_path / "run", rank=rank)) for rank in (0, 1)] == [5, 5]


def test_the_training_side_on_python_312():
    run_tests(built_python("3.12"), "-m", "not slow", *TRAINING_SIDE)


def test_pretrain_on_python_312():
    run_tests(
        built_python("3.12"), "tests/integration/test_pretrain.py", "-k", "identical and two and stages"
    )
