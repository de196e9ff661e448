"""`run` and `doctor`, as a user calls them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launch import megatron_path

MODULE = [sys.executable, "-m", "mindspeed_perf"]
SCRIPT = [str(Path(sys.executable).with_name("mindspeed-perf"))]


def call(command, **env):
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("entry", [MODULE, SCRIPT])
def test_run_starts_a_script_as_python_would_but_patched(tmp_path, entry):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "sibling.py").write_text("")
    (tmp_path / "job" / "train.py").write_text(
        "import sys, json, sibling\n"
        "loaded = [name in sys.modules for name in ('mindspeed_perf.patch', 'torch')]\n"
        "print(json.dumps([__name__, sys.argv[1:], *loaded]))\n"
        "sys.exit(7)\n"
    )
    run = call([*entry, "run", "job/train.py", "--cpu", "a b", "--help"])
    assert (run.returncode, json.loads(run.stdout)) == (
        7,
        ["__main__", ["--cpu", "a b", "--help"], True, False],
    )


def test_run_names_a_missing_script_and_a_bad_setting_in_one_line(tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    missing = call([*MODULE, "run", "absent.py"])
    bad = call([*MODULE, "run", "train.py"], MINDSPEED_PERF_CLEAN="yes")
    for run, cause in ((missing, "absent.py"), (bad, "MINDSPEED_PERF_CLEAN='yes'")):
        assert (
            run.returncode == 2 and cause in run.stderr and len((run.stdout + run.stderr).splitlines()) == 1
        )


@pytest.mark.slow
def test_doctor_reports_the_installation_and_a_wrong_label():
    facts = json.loads(call([*MODULE, "doctor", "--json"], PYTHONPATH=str(megatron_path("0.17.1"))).stdout)
    assert facts["megatron"]["version"] == "0.17.1" and facts["torch"]["error"] is None
    assert facts["patches"]["timers"]["would_apply"] and facts["apex"] == "absent"
    text = call([*MODULE, "doctor"], PYTHONPATH=str(megatron_path("0.8.0")), ML_VERSION="2.3").stdout
    assert "Set ML_VERSION=auto (or 2.0.0, 2.1.0)" in text and "no pretrain()" in text


def test_doctor_works_when_torch_cannot_be_imported_for_lack_of_cann(tmp_path):
    for package, source in {
        "torch": "raise RuntimeError('Failed to load the backend extension: torch_npu')",
        "torch_npu": "raise ImportError('libhccl.so')",
        "mindspeed": "",
    }.items():
        (tmp_path / "site" / package).mkdir(parents=True)
        (tmp_path / "site" / package / "__init__.py").write_text(source)
    run = call([*MODULE, "doctor"], PYTHONPATH=str(tmp_path / "site"), MINDSPEED_PERF_CLEAN="x")
    assert run.returncode == 0
    for expected in (
        "cannot be imported",
        "set_env.sh",
        "MindSpeed supplies a stand-in",
        "MINDSPEED_PERF_CLEAN='x'",
    ):
        assert expected in run.stdout
