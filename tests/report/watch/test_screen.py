import io
import re
from dataclasses import replace

import pytest
from rich.console import Console

from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.report.watch.screen import view
from mindspeed_perf.report.watch.sparkline import sparkline
from tests.support.heartbeats import FORWARD, RECEIVE, HandWrittenRun


def shown(snapshot, width=80, height=22, encoding="utf-8"):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=width)
    return [line.plain for line in view(snapshot, console, height)]


def test_it_has_every_figure(healthy):
    text = "\n".join(shown(replace(healthy, mfu_fraction=0.418, time_left_s=3e5)))
    for pattern in (
        r"HEALTHY: ",
        r"Step +30 of 500",
        r"Step time +[\d.]+ ms +[▁-█]{20,}  [\d.]+ ms to",
        r"Loss +[\d.]+ +█[▁-█]+▁  ",
        r"Throughput +[\d.]+ samples/s, [\d,]+ tokens/s",
        r"MFU +41.8%",
        r"Goodput +[\d.]+%",
        r"Time left +3.5 days",
        r"Memory headroom +[\d.]+ GiB \(\d+%\) on rank",
        r"Slowest ranks +rank \d",
    ):
        assert re.search(f"^{pattern}", text, re.MULTILINE), pattern


@pytest.mark.parametrize(("width", "height"), [(160, 48), (80, 22), (40, 10), (10, 2)])
def test_it_fits_the_terminal_and_names_stay_text(degraded, width, height):
    lines = shown(degraded, width, height)
    assert lines[0].startswith("DEGRADED:") and len(lines) <= height
    assert all(len(line) <= width and line.isprintable() for line in lines)
    assert width < 160 or r"([red]<b>\x1b[2J\nDOWN:)" in "".join(lines)


def test_findings_lose_their_detail_before_one_is_left_out(degraded):
    roomy, tight = (" ".join(shown(degraded, height=height)) for height in (60, 17))
    assert "It began in step 12" in roomy and "It began" not in tight
    assert re.search(r"\d\. Slow compute: rank 3", tight) and re.search(r"\d\. Waiting for data", tight)


def test_a_hang_shows_its_suspect(monkeypatch):
    run = HandWrittenRun(monkeypatch)
    for rank in run.ranks:
        run.stall(rank, FORWARD if rank == 2 else RECEIVE)
    text = "\n".join(shown(Watcher(["run"]).refresh()))
    assert text.startswith("DOWN: ") and "stalled in training" in text and "Suspect: rank 2" in text


def test_an_ascii_terminal_gets_only_ascii(degraded):
    assert "".join(shown(degraded, width=60, encoding="ascii")).isascii()


def test_noise_lies_flat_and_a_missing_value_leaves_a_gap():
    assert sparkline([100, 101, None, 100, 150]) == "▁▁ ▁█"
    assert sparkline([100, 101, 100]) == "▁▁▁" and sparkline([0, 0]) == "▁▁"
