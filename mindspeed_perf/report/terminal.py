"""The report as one screen of text."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table

from mindspeed_perf.analysis.sources.rank_log import Json
from mindspeed_perf.report import wording


def console() -> Console:
    """With markup off, so that names from the run stay text."""
    screen = Console(markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 110
    return screen


def show(title: str, summary: Json) -> None:
    screen = console()
    screen.print(wording.printable(title), style="bold", soft_wrap=True)
    screen.print(wording.printable(wording.headline(summary)), end="\n\n")
    for line in wording.trouble(summary):
        screen.print(wording.printable(line), style="red", soft_wrap=True)
    if wording.trouble(summary):
        screen.print()
    if summary["analysed_steps"]["count"]:
        _show_findings(screen, summary)
        figures = Table.grid(padding=(0, 2))
        figures.add_column(style="bold", no_wrap=True)
        for label, text in wording.figures(summary):
            figures.add_row(label, wording.printable(text))
        stages = Table(
            box=box.SIMPLE_HEAD, pad_edge=False, caption="Means per step. Communication includes waiting."
        )
        for name in wording.STAGE_COLUMNS:
            stages.add_column(name, justify="right")
        for row in wording.stage_rows(summary):
            stages.add_row(*row)
        screen.print(figures)
        screen.print(stages)
    for note in summary["notes"]:
        screen.print(wording.printable(f"Note: {note}"), style="yellow", soft_wrap=True)


def _show_findings(screen: Console, summary: Json) -> None:
    if all(finding["cause"] == "bubble" for finding in summary["findings"]):
        screen.print("No fault stands out from this run's noise.", end="\n\n")
    for number, finding in enumerate(wording.findings(summary), 1):
        screen.print(wording.printable(f"{number}. {finding['title']}, {finding['gain']}"), style="bold")
        # Left to the terminal to wrap, so that flags can be copied whole.
        screen.print("   " + wording.printable(finding["evidence"]), soft_wrap=True)
        screen.print("   " + wording.printable(finding["advice"]), style="green", soft_wrap=True, end="\n\n")
