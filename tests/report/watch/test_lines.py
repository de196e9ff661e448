import contextlib
import io
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mindspeed_perf.report.watch import lines


@pytest.fixture
def show(capsys, monkeypatch):
    """Gives what a refresh at that second prints, without the date."""
    log = lines.PlainLines()

    def at(second, snapshot):
        monkeypatch.setattr(lines, "time", SimpleNamespace(monotonic=lambda: second))
        log.update(snapshot)
        return [line.split(" ", 2)[2] for line in capsys.readouterr().out.splitlines()]

    return at


def at_step(snapshot, number):
    return replace(snapshot, history=[replace(snapshot.last_step, number=number)])


def test_a_line_is_for_a_change_or_for_progress(show, waiting, healthy, degraded):
    assert show(0, waiting)[0].startswith("INCONCLUSIVE: Waiting for the run to start: absent")
    assert show(2, waiting) == []
    assert show(4, healthy)[0].startswith("HEALTHY: ")
    assert show(6, replace(healthy, history=[replace(healthy.last_step, step_ms=1.0)])) == []
    (progress,) = show(8, at_step(healthy, 31))
    assert progress.startswith("healthy | ") and "| step 31 of 500 |" in progress
    changed = show(8, degraded)
    assert changed[0].startswith("DEGRADED: ") and any(". Slow compute: rank 3" in line for line in changed)
    assert all(line.isprintable() for line in changed)


def test_progress_thins_out_to_a_line_a_minute_and_a_change_never_waits(show, healthy, degraded):
    counts = [len(show(second, at_step(healthy, second))) for second in range(0, 3600, 2)]
    assert all(counts[:10]) and sum(counts[-300:]) == 10
    assert show(3600, degraded)[0].startswith("DEGRADED: ")


def test_a_full_disk_under_the_log_does_not_end_the_watch(waiting, healthy, capsys):
    log = lines.PlainLines()
    with io.TextIOWrapper(io.FileIO("/dev/full", "w")) as full, contextlib.redirect_stdout(full):
        log.update(waiting)
    log.update(healthy)
    assert "HEALTHY: " in capsys.readouterr().out
