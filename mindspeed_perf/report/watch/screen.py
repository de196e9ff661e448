"""The live view. It fits the terminal: findings give up their detail before anything is cut."""

from __future__ import annotations

import sys
import time
from contextlib import contextmanager
from typing import Callable, Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.verdict import State
from mindspeed_perf.report.findings import FindingText
from mindspeed_perf.report.terminal import verdict_line
from mindspeed_perf.report.watch import texts
from mindspeed_perf.report.watch.messages import Messages
from mindspeed_perf.report.watch.sparkline import sparkline
from mindspeed_perf.report.wording import MISSING, duration, milliseconds, percent

_LABEL_WIDTH = 17
_VALUE_WIDTH = 11
_RANGE_WIDTH = 24
_INDENT = "   "
_TALL = 1000


@contextmanager
def live_screen(console: Console, messages: Messages) -> Iterator[Screen]:
    """Not on the alternate screen, so that warnings can scroll above it, and the last view stays."""
    first = Text("Reading the run...")
    with Live(first, console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
        yield Screen(live, messages)


class Screen:
    def __init__(self, live: Live, messages: Messages) -> None:
        self._live, self._messages, self._size = live, messages, live.console.size

    def update(self, snapshot: Snapshot) -> None:
        console = self._live.console
        if console.size != self._size:  # The terminal has broken the old lines anew.
            self._size = console.size
            console.clear()
        # A full view has pushed the latest message off the screen.
        footer = [Text(self._messages.latest, "yellow")] if self._messages.latest else []
        footer.append(Text(f"Updated {texts.now_text()}. Ctrl-C quits.", "dim"))
        lines = view(snapshot, console, max(console.height - len(footer) - 1, 1))
        self._live.update(Group(*lines, *(_cut(line, console) for line in footer)), refresh=True)


class StillScreen:
    """For a single pass, which may scroll."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def update(self, snapshot: Snapshot) -> None:
        self._console.print(Group(*view(snapshot, self._console, _TALL)))


def view(snapshot: Snapshot, console: Console, height: int) -> list[Text]:
    """At most `height` lines, none of them wider than the console."""
    sentence = texts.one_line(texts.verdict_sentence(snapshot))
    lines = list(verdict_line(snapshot.verdict.state, sentence).wrap(console, console.width))
    if snapshot.summary is not None:
        lines.append(Text(texts.one_line(texts.job_text(snapshot.summary)), "dim"))
    lines.append(Text())
    for label, text in _figures(snapshot, console):
        lines.append(Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), texts.one_line(text)))
    lines += _problems(snapshot, console, height - len(lines))
    return [_cut(line, console) for line in lines[:height]]


def _cut(line: Text, console: Console) -> Text:
    line.truncate(console.width, overflow="crop" if console.options.ascii_only else "ellipsis")
    return line


def _figures(snapshot: Snapshot, console: Console) -> list[tuple[str, str]]:
    rows = [("Phase", _phase(snapshot))]
    if snapshot.history:
        rows += [
            ("Step", _step(snapshot)),
            ("Step time", _history([step.step_ms for step in snapshot.history], milliseconds, console)),
            ("Loss", _history([step.loss for step in snapshot.history], texts.loss_text, console)),
        ]
    if snapshot.history and snapshot.summary is not None:
        rows += [
            ("Throughput", texts.throughput_text(snapshot)),
            ("MFU", percent(snapshot.mfu_fraction)),
            ("Goodput", percent(snapshot.goodput_fraction)),
            ("Time left", texts.long_duration(snapshot.time_left_s)),
            ("Memory headroom", texts.headroom_text(snapshot)),
            ("Slowest ranks", _as_many_as_fit(texts.slowest_rank_texts(snapshot), console)),
        ]
    return rows


def _phase(snapshot: Snapshot) -> str:
    text = texts.phase_text(snapshot)
    if snapshot.verdict.state is State.DOWN or snapshot.phase in (Phase.TRAINING, Phase.ENDED):
        return text
    return f"{text}, for {duration(snapshot.phase_s)}"


def _step(snapshot: Snapshot) -> str:
    text, end_s = texts.step_text(snapshot), snapshot.history[-1].end_s
    if end_s is None or end_s > time.time():
        return text
    return f"{text}, ended {texts.long_duration(time.time() - end_s)} ago"


def _history(values: Sequence[float | None], words: Callable[[float | None], str], console: Console) -> str:
    """The latest value, a character for each of the latest steps, and the range of those."""
    room = console.width - _LABEL_WIDTH - _VALUE_WIDTH - _RANGE_WIDTH
    shown = values[-room:] if room > 0 else []
    known = [value for value in shown if value is not None]
    if len(known) < 2:
        return words(values[-1])
    line = sparkline(shown, console.options.ascii_only)
    return f"{words(values[-1]):<{_VALUE_WIDTH - 1}} {line}  {words(min(known))} to {words(max(known))}"


def _as_many_as_fit(items: list[str], console: Console) -> str:
    while len(items) > 1 and len(", ".join(items)) > console.width - _LABEL_WIDTH:
        items = items[:-1]
    return ", ".join(items) or MISSING


def _problems(snapshot: Snapshot, console: Console, height: int) -> list[Text]:
    """Of a job that is down, the suspects come first."""
    findings = texts.current_findings(snapshot)
    trouble = [_wrapped(line, "red", console) for line in texts.trouble_lines(snapshot)]
    if not trouble and not findings:
        return []
    for detailed in reversed(range(len(findings) + 1)):
        paragraphs = [[Text()], *trouble]
        paragraphs += [
            _finding(place, one, place <= detailed, console) for place, one in enumerate(findings, 1)
        ]
        if sum(map(len, paragraphs)) <= height:
            break
    else:
        while paragraphs and sum(map(len, paragraphs)) >= height:
            paragraphs.pop()
        paragraphs.append([Text("There is more in `mindspeed-perf report`.", "dim")])
    return [line for paragraph in paragraphs for line in paragraph]


def _finding(number: int, finding: FindingText, is_detailed: bool, console: Console) -> list[Text]:
    lines = _wrapped(f"{number}. {finding.title}, {finding.gain}", "bold", console)
    if is_detailed:
        lines += _wrapped(finding.evidence, "none", console, _INDENT)
        lines += _wrapped(finding.advice, "green", console, _INDENT)
    return lines


def _wrapped(text: str, style: str, console: Console, indent: str = "") -> list[Text]:
    lines = Text(texts.one_line(text), style).wrap(console, max(console.width - len(indent), 1))
    return [Text(indent) + line for line in lines]
