"""A comparison of two runs as text."""

from __future__ import annotations

from typing import Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from mindspeed_perf.analysis.compared_parts import ComparedParts
from mindspeed_perf.analysis.comparison import Comparison
from mindspeed_perf.analysis.gate import Gate, Result
from mindspeed_perf.report import terminal
from mindspeed_perf.report.comparison import sentences, tables
from mindspeed_perf.report.wording import printable

_STYLES = {Result.PASSED: "bold green", Result.FAILED: "bold red", Result.INCONCLUSIVE: "bold yellow"}


def show(comparison: Comparison, parts: ComparedParts, gate: Gate | None) -> None:
    screen = terminal.console()
    _show_prose(screen, sentences.headline(comparison), "bold")
    if gate is not None:
        sentence = sentences.gate_sentence(comparison, gate)
        _show_prose(screen, f"{gate.result.name}: {sentence}", _STYLES[gate.result])
    screen.print()
    for label, summary in (("A", comparison.a), ("B", comparison.b)):
        screen.print(printable(f"{label}: {summary.title} ({sentences.steps_text(summary)})"), soft_wrap=True)
    for table in tables.figure_tables(comparison, parts):
        screen.print(_table(table.columns, table.rows, "right"))
        if table.caption:
            _show_prose(screen, table.caption, "dim")
    _show_settings(screen, tables.settings(comparison))
    terminal.show_notes(screen, comparison.notes)


def _show_prose(screen: Console, text: str, style: str) -> None:
    """In a file it stays one line, for grep."""
    screen.print(text, style=style, soft_wrap=not screen.is_terminal)


def _table(columns: Sequence[str], rows: list[list[str]], justify: JustifyMethod) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(columns):
        table.add_column(title, justify=justify if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _show_settings(screen: Console, settings: tables.Settings) -> None:
    screen.print(_table(tables.SETTING_COLUMNS, settings.rows, "left") if settings.rows else "")
    for title, arguments in settings.lists.items():
        screen.print(title, style="bold")
        screen.print(printable(", ".join(arguments)), end="\n\n")
    for sentence in settings.sentences:
        screen.print(sentence)
