"""The calculator and timer tests, run again in a process of their own on each other wheel."""

import pytest

from tests.support.launch import ROOT, start_python

FILES = ["tests/runtime/features/test_calculator.py", "tests/runtime/features/test_megatron_timers.py"]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.5.0", "0.6.0", "0.8.0", "0.12.1", "0.16.1", "0.21.0"])
def test_the_contract_holds_on(version):
    words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--megatron={version}", *FILES]
    with start_python(words, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, cwd=ROOT, warm=True) as running:
        running.wait().check()
