"""The report as one screen of text."""

from __future__ import annotations

import string
from typing import Iterable

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.analysis.verdict import State
from mindspeed_perf.report.accounting import TimeBar, efficiency_figures, time_bar, timer_tables
from mindspeed_perf.report.configuration_changes import change_figures
from mindspeed_perf.report.details import detail_tables
from mindspeed_perf.report.findings import finding_texts
from mindspeed_perf.report.health import trouble
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.summary import STAGE_CAPTION, STAGE_COLUMNS, figures, headline, stage_rows
from mindspeed_perf.report.verdict import verdict_text
from mindspeed_perf.report.wording import printable

_WIDEST_BAR = 100
_VERDICT_COLOURS = {
    State.HEALTHY: "green",
    State.DEGRADED: "yellow",
    State.DOWN: "red",
    State.INCONCLUSIVE: "default",
}


def console() -> Console:
    """With markup off, so that names from the run stay text."""
    screen = Console(markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 110
    return screen


def verdict_line(state: State, sentence: str) -> Text:
    # The word says it all, for a log or a terminal without colour.
    word = (f"{state.name}:", f"bold reverse {_VERDICT_COLOURS[state]}")
    return Text.assemble(word, " ", (printable(sentence), "bold"))


def show(summary: Summary, diagnosis: Diagnosis) -> None:
    screen = console()
    show_prose(screen, verdict_line(*verdict_text(summary, diagnosis)))
    screen.print()
    screen.print(printable(summary.title), style="bold", soft_wrap=True)
    screen.print(printable(headline(summary)), end="\n\n")
    if lines := trouble(summary.health):
        screen.print(printable("\n".join(lines)), style="red", soft_wrap=True, end="\n\n")
    if summary.analysed_steps.count:
        if efficiency := efficiency_figures(summary):
            screen.print(_figure_table(efficiency), "", sep="\n")
        if bar := time_bar(summary, diagnosis):
            _show_time_bar(screen, bar)
        _show_findings(screen, diagnosis)
        if changes := change_figures(summary.configuration_changes):
            screen.print(_figure_table(changes), "", sep="\n")
        screen.print(_figure_table(figures(summary, diagnosis)))
        _show_table(screen, STAGE_COLUMNS, stage_rows(summary, diagnosis), STAGE_CAPTION)
        for table in (*detail_tables(diagnosis.breakdown), *timer_tables(summary)):
            _show_table(screen, table.columns, table.rows, table.caption)
    else:  # A job can run out of memory in its first step.
        _show_findings(screen, diagnosis)
    show_notes(screen, (*summary.notes, *diagnosis.notes))


def show_notes(screen: Console, notes: Iterable[Note]) -> None:
    for note in notes:
        show_prose(screen, Text(printable(f"Note: {note_text(note)}"), "yellow"))


def show_prose(screen: Console, text: Text, indent: str = "", hanging: str = "") -> None:
    """A terminal breaks it between words. In a file it stays one line, for grep."""
    lines = text.wrap(screen, screen.width - len(indent + hanging)) if screen.is_terminal else [text]
    for place, line in enumerate(lines):
        screen.print(Text(indent + (hanging if place else "")) + line, soft_wrap=True)


def _show_findings(screen: Console, diagnosis: Diagnosis) -> None:
    findings = finding_texts(diagnosis)
    first_ended = next((finding for finding in findings if finding.has_ended), None)
    for number, finding in enumerate(findings, 1):
        if finding is first_ended:
            screen.print("Faults that have ended", style="bold")
        styles = ("none", "dim", "dim") if finding.has_ended else ("bold", "none", "green")
        show_prose(screen, Text(printable(f"{number}. {finding.title}, {finding.gain}"), styles[0]))
        show_prose(screen, Text(printable(finding.evidence), styles[1]), indent="   ")
        for line in printable(finding.advice).splitlines():
            if "--" in line:  # Left to the terminal to wrap, so that flags and commands can be copied whole.
                screen.print(Text("   ") + Text(line, styles[2]), soft_wrap=True)
            else:
                show_prose(screen, Text(line, styles[2]), indent="   ")
        screen.print()


def _show_time_bar(screen: Console, bar: TimeBar) -> None:
    """Each part has a letter as well as a colour, so that the bar can be read in a log."""
    width, line, legend, filled = min(screen.width, _WIDEST_BAR), Text(), [], 0.0
    for share, letter in zip(bar.shares, string.ascii_uppercase):
        filled += share.fraction
        style = f"bold black on {share.colour}"
        line.append(letter * (round(filled * width) - len(line)), style)
        legend.append(Text.assemble((letter, style), " ", share.label))
    screen.print("Where the time went", style="bold")
    screen.print(line)
    screen.print(Columns(legend, padding=(0, 3)), width=width)
    screen.print(bar.not_measured, end="\n\n" if bar.not_measured else "\n")


def _figure_table(rows: list[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for label, text in rows:
        table.add_row(label, printable(text))
    return table


def _show_table(screen: Console, columns: Iterable[str], rows: list[list[str]], caption: str) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption, min_width=len(caption))
    table.collapse_padding = screen.width < _WIDEST_BAR
    for name in columns:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*map(printable, row))
    screen.print(table)
