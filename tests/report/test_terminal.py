"""The report on a real terminal's screen. Elsewhere the tests read it as a file."""

import pytest
from rich.console import Console

from mindspeed_perf.report import terminal
from tests.support.runs import report_text
from tests.support.synthetic_job import Job, SlowRank, write_run


@pytest.mark.parametrize("width", [80, 160])
def test_no_word_cell_or_flag_is_broken(tmp_path, monkeypatch, width):
    write_run(tmp_path, Job(stages=4, dp=2, steps=14, forward_ms=60, fault=SlowRank(5)))
    screen = Console(force_terminal=True, color_system=None, width=width, height=50, markup=False)
    monkeypatch.setattr(terminal, "console", lambda: screen)
    lines = report_text(tmp_path).splitlines()
    assert lines[0].startswith("DEGRADED: ")
    assert all("--" in line or str(tmp_path) in line for line in lines if len(line) > width)
    assert any("Pass --num-layers-per-virtual-pipeline-stage 1." in line for line in lines)
    assert sum("GiB of 80" in line for line in lines) == 4
