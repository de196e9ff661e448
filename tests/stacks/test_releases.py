"""The calculator and timer tests, run again in a fresh process on each other wheel."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.5.0", "0.6.0", "0.8.0", "0.12.1", "0.16.1", "0.21.0"])
def test_the_contract_holds_on(version):
    files = ["tests/runtime/features/test_calculator.py", "tests/runtime/features/test_megatron_timers.py"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--megatron={version}",
        *files,
    ]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
