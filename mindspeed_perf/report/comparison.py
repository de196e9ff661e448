"""A comparison of two runs as text."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table

from mindspeed_perf.analysis.changed_settings import ChangedSetting
from mindspeed_perf.analysis.comparison import Comparison
from mindspeed_perf.analysis.difference import Difference
from mindspeed_perf.report import terminal
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.summary import PHASE_TITLES
from mindspeed_perf.report.wording import MISSING, NOISE_VERDICTS, number, percent, printable, setting_value

_MOST_ONE_SIDED_ROWS = 20


def show(comparison: Comparison) -> None:
    screen = terminal.console()
    for label, summary in (("A", comparison.a), ("B", comparison.b)):
        analysed = summary.analysed_steps
        steps = f"steps {analysed.first} to {analysed.last}" if analysed.count else "no steps"
        screen.print(printable(f"{label}: {summary.title} ({steps})"), soft_wrap=True)
    screen.print()
    screen.print(_verdict(comparison.step_ms), style="bold", soft_wrap=True)
    screen.print(_figure_table(comparison))
    screen.print(_phase_table(comparison))
    _show_settings(screen, comparison)
    terminal.show_notes(screen, comparison.notes)


def _verdict(step_ms: Difference) -> str:
    change = step_ms.change_fraction
    if step_ms.exceeds_noise is None or change is None:
        return "There are too few steps to tell whether the step time changed."
    if not step_ms.exceeds_noise:
        return "The step times differ by no more than the noise."
    return f"A step of B takes {percent(abs(change))} {'more' if change > 0 else 'less'} time."


def _figure_table(comparison: Comparison) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("A", "B", "Change", "Noise", ""):
        table.add_column(title, justify="right")
    for title, figure, digits in (
        ("Step time, mean (ms)", comparison.step_ms, 1),
        ("Samples/s", comparison.samples_per_second, 1),
        ("Tokens/s", comparison.tokens_per_second, 0),
    ):
        if figure.a is None and figure.b is None:
            continue
        table.add_row(
            title,
            number(figure.a, digits),
            number(figure.b, digits),
            MISSING if figure.change_fraction is None else f"{figure.change_fraction:+.1%}",
            percent(figure.noise / figure.a) if figure.noise is not None and figure.a else MISSING,
            NOISE_VERDICTS[figure.exceeds_noise],
        )
    return table


def _phase_table(comparison: Comparison) -> Table:
    caption = "A -> B, in ms per step; * is beyond noise. Communication includes waiting."
    if comparison.a.layout.has_compute_groups or comparison.b.layout.has_compute_groups:
        caption += " That of TP, CP and EP is in compute."
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption)
    for title in ("Stage", *PHASE_TITLES.values(), "Peak GiB"):
        table.add_column(title, justify="right", overflow="fold")
    stages = comparison.stages if len(comparison.stages) > 1 else []
    for stage in (*stages, comparison.all_stages):
        cells = ["all" if stage.stage is None else str(stage.stage)]
        for phase in PHASE_TITLES:
            figure = stage.phase_ms[phase]
            cells.append(_pair(figure.a, figure.b) + (" *" if figure.exceeds_noise else "  "))
        table.add_row(*cells, _pair(*stage.peak_memory_bytes, unit=2**30))
    return table


def _pair(a: float | None, b: float | None, unit: int = 1) -> str:
    if a is None and b is None:
        return MISSING
    return " -> ".join(MISSING if value is None else number(value / unit, 1) for value in (a, b))


def _show_settings(screen: Console, comparison: Comparison) -> None:
    changes = comparison.settings
    one_sided = [each for each in changes if each.group == "arguments" and None in (each.a, each.b)]
    if not changes:
        same = "recorded settings" if comparison.has_every_argument else "settings that both runs recorded"
        screen.print(f"\nThe {same} are the same.")
    elif len(one_sided) <= _MOST_ONE_SIDED_ROWS:
        screen.print(_settings_table(changes))
    else:
        # Another release of Megatron adds hundreds of arguments, which would bury those that changed.
        if others := [each for each in changes if each not in one_sided]:
            screen.print(_settings_table(others))
        _show_one_sided(screen, "A", {each.name: each.a for each in one_sided if each.b is None})
        _show_one_sided(screen, "B", {each.name: each.b for each in one_sided if each.a is None})
    if comparison.arguments_not_compared:
        arguments = counted(len(comparison.arguments_not_compared), "argument")
        screen.print(f"Not compared: {arguments} that only one run recorded. --json names them.")


def _settings_table(changes: list[ChangedSetting]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Changed", "", "A", "B"):
        table.add_column(title, overflow="fold")
    for change in changes:
        table.add_row(
            *map(printable, (change.group, change.name, setting_value(change.a), setting_value(change.b)))
        )
    return table


def _show_one_sided(screen: Console, label: str, arguments: dict[str, object]) -> None:
    if arguments:
        screen.print(f"{counted(len(arguments), 'argument')} set only in {label}:", style="bold")
        listed = ", ".join(f"{name}={setting_value(value)}" for name, value in arguments.items())
        screen.print(printable(listed), end="\n\n")
