"""A plan as text: the answer, a table of candidates, their flags, and their memory by stage."""

from __future__ import annotations

import math
import shlex
from typing import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mindspeed_perf.analysis.plan import Plan
from mindspeed_perf.analysis.planning.left_out import MayBeFaster, MayNotFit
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Prediction
from mindspeed_perf.report.plan import sentences
from mindspeed_perf.report.plan.left_out import why_left_out
from mindspeed_perf.report.terminal import console, show_notes, show_prose
from mindspeed_perf.report.wording import MISSING, number, printable, size

_FITS = {Fit.YES: "yes", Fit.MAYBE: "maybe", Fit.NO: "NO", Fit.UNKNOWN: "?"}
_INDENT = " " * 3
_STAGES_IN_A_ROW = 8


def show(plan: Plan) -> None:
    screen = console()
    show_prose(screen, Text(sentences.answer(plan), "bold"))
    for warning in sentences.warnings(plan):
        show_prose(screen, Text(printable(warning), "bold red"))
    screen.print()
    screen.print(printable(plan.run.title), style="bold", soft_wrap=True)
    screen.print(sentences.recorded_job(plan), end="\n\n")
    rows = {"Now": plan.current, **{str(place): each for place, each in enumerate(plan.candidates, 1)}}
    unit = _memory_unit(plan)
    screen.print(_overview(rows, sentences.step_digits(plan), unit), "", sep="\n")
    for place, candidate in enumerate(plan.candidates, 1):
        _show_change(screen, plan, f"{place}.", candidate, sentences.consequences(candidate))
    _show_memory(screen, plan, rows, unit)
    left_out = [note for note in plan.notes if isinstance(note, (MayNotFit, MayBeFaster))]
    if left_out:
        screen.print("Not recommended", style="bold")
    for note in left_out:
        _show_change(screen, plan, " -", note.prediction, why_left_out(note))
    if plan.candidates:
        show_prose(screen, Text(sentences.ESTIMATES))
    for sentence in sentences.about_memory(plan):
        show_prose(screen, Text(f"Note: {sentence}", "yellow"))
    show_notes(screen, [note for note in plan.notes if note not in left_out])


def _show_change(screen: Console, plan: Plan, label: str, prediction: Prediction, remark: str) -> None:
    show_prose(screen, Text(f"{label} {sentences.changes(plan, prediction)}", "bold"), hanging=_INDENT)
    _show_flags(screen, "Add:", prediction.flags.add)
    _show_flags(screen, "Remove:", prediction.flags.remove)
    show_prose(screen, Text(remark), _INDENT)
    screen.print()


def _memory_unit(plan: Plan) -> tuple[str, int]:
    most = max((peak.value for peak in plan.current.peak_bytes or ()), default=2**30)
    return ("GiB", 2**30) if most >= 2**30 else ("MiB", 2**20)


def _table(columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, name in enumerate(columns):
        table.add_column(name, justify="right" if place else "left", overflow="fold")
    return table


def _overview(rows: dict[str, Prediction], digits: int, unit: tuple[str, int]) -> Table:
    table = _table(["", "PP", "DP", "Chunks", "Step, ms", "Gain, %", f"Peak, {unit[0]}", "Fits"])
    for label, row in rows.items():
        shape = row.configuration.stages, row.configuration.dp_size, row.configuration.chunks
        gain, peak = "", MISSING
        if label != "Now":
            value, low, high = (100 * each for each in row.gain)
            gain = _with_range(value, low, high, joint=" to ", whole_from=10)
        if row.peak_bytes:
            value, low, high = (max(each) / unit[1] for each in zip(*row.peak_bytes))
            peak = _with_range(value, low, high, joint="-", whole_from=100)
        table.add_row(label, *map(str, shape), number(row.step_ms.value, digits), gain, peak, _FITS[row.fit])
    return table


def _with_range(value: float, low: float, high: float, joint: str, whole_from: float) -> str:
    """Large ends are rounded outwards to whole numbers, so that a row fits into 80 columns."""
    if low == high:
        return f"{value:.1f}"
    if max(-low, high) >= whole_from and not 0 < low < 1:
        return f"{value:.1f} ({math.floor(low)}{joint}{math.ceil(high)})"
    return f"{value:.1f} ({low:.1f}{joint}{high:.1f})"


def _show_flags(screen: Console, label: str, words: Sequence[str]) -> None:
    """As a shell reads them. In a terminal, a backslash joins lines that break between two flags."""
    lead = f"{_INDENT}{label:8}"
    room = screen.width - len(lead) - len(" \\")
    flags: list[str] = []
    for word in map(printable, map(shlex.quote, words)):
        if flags and not word.startswith("--") and len(f"{flags[-1]} {word}") <= room:
            flags[-1] += f" {word}"  # A value stays with its flag.
        else:
            flags.append(word)
    lines: list[str] = []
    for flag in flags:
        if lines and (not screen.is_terminal or len(f"{lines[-1]} {flag}") <= room):
            lines[-1] += f" {flag}"
        else:
            lines.append(flag)
    if lines:
        text = f" \\\n{' ' * len(lead)}".join(lines)
        screen.print(Text.assemble(lead, (text, "green")), soft_wrap=True)


def _show_memory(screen: Console, plan: Plan, rows: dict[str, Prediction], unit: tuple[str, int]) -> None:
    cells = {
        label: [f"{peak.value / unit[1]:.1f}" for peak in row.peak_bytes]
        for label, row in rows.items()
        if row.peak_bytes
    }
    if not cells:
        return
    total = f"; a device has {size(plan.device_bytes)}" if plan.device_bytes else ""
    screen.print(f"Peak allocated memory in {unit[0]}{total}", style="bold")
    stages = max(map(len, cells.values()))
    width = max(len(cell) for row in cells.values() for cell in row) + 2
    # Twice as many where they fit, so that a row starts at a round stage.
    in_a_row = _STAGES_IN_A_ROW * (2 if len("Stage") + 2 * _STAGES_IN_A_ROW * width <= screen.width else 1)
    for first in range(0, stages, in_a_row):
        shown = range(first, min(stages, first + in_a_row))
        table = _table(["Stage", *map(str, shown)])
        for label, row in cells.items():
            if len(row) > first:
                table.add_row(label, *row[first : shown.stop])
        screen.print(table, "", sep="\n")
