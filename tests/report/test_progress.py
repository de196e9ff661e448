"""Progress shows only for long work, and never on stdout."""

import json

import pytest

from mindspeed_perf.analysis.progress import Work
from mindspeed_perf.cli import main
from mindspeed_perf.report import progress
from tests.support.synthetic_job import Job, write_run

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


@pytest.fixture
def command(capsys, monkeypatch):
    write_run("run", Job(stages=2, microbatches=2, steps=5))

    def run(*words, quiet_s, terminal=False, status=0):
        monkeypatch.setattr(progress, "_QUIET_S", quiet_s)
        monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
        monkeypatch.setenv("TERM", "xterm")
        assert main(words) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("terminal", [False, True])
def test_quick_work_shows_nothing(command, terminal):
    assert command("report", "run", quiet_s=3600, terminal=terminal).err == ""


def test_a_log_gets_plain_lines_and_the_json_stays_whole(command):
    printed = command("report", "run", "--json", quiet_s=0)
    assert "Reading ranks: 1 of 2\n" in printed.err and "\x1b" not in printed.err
    assert json.loads(printed.out)["ranks"] == 2


def test_a_terminal_gets_bars_and_the_json_stays_whole(command):
    printed = command("compare", "run", "run", "--json", quiet_s=0, terminal=True)
    assert "Reading ranks" in printed.err and "0/2" in printed.err
    assert json.loads(printed.out)["settings"] == []


def test_the_cursor_is_back_before_an_error_is_printed(command, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr("mindspeed_perf.report.perfetto.load_timeline", fail)
    printed = command("trace", "run", "-o", "trace.json", quiet_s=0, terminal=True, status=2)
    before_error = printed.err.partition("mindspeed-perf: cannot write")[0]
    assert "Writing steps" in before_error
    assert before_error.rindex(SHOW_CURSOR) > before_error.rindex(HIDE_CURSOR)


def test_all_work_has_a_title():
    assert set(progress._TITLES) == set(Work)
