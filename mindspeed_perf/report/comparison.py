"""A comparison of two runs as text."""

from __future__ import annotations

import json

from rich import box
from rich.table import Table

from mindspeed_perf.analysis.comparison import PHASES
from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.analysis.sources.rank_log import Json
from mindspeed_perf.report import terminal, wording

_FIGURES = (
    ("Step time, mean (ms)", "step_ms", 1),
    ("Samples/s", "samples_per_second", 1),
    ("Tokens/s", "tokens_per_second", 0),
)
_PHASE_TITLES = ("Compute", "Data wait", "Communication", "Optimizer")
_VERDICTS = {True: "beyond noise", False: "within noise", None: "cannot tell"}


def show(comparison: Json) -> None:
    screen = terminal.console()
    for label, run in comparison["runs"].items():
        window = run["analysed_steps"]
        steps = f"steps {window['first']} to {window['last']}" if window["count"] else "no steps"
        screen.print(wording.printable(f"{label.upper()}: {run['title']} ({steps})"), soft_wrap=True)
    screen.print()
    screen.print(_verdict(comparison["step_ms"]), style="bold", soft_wrap=True)
    screen.print(_figures(comparison))
    screen.print(_phases(comparison))
    screen.print(_settings(comparison) if comparison["settings"] else "\nThe recorded settings are the same.")
    for note in comparison["notes"]:
        screen.print(wording.printable(f"Note: {note}"), style="yellow", soft_wrap=True)


def _verdict(step_ms: Json) -> str:
    change = step_ms["change_fraction"]
    if step_ms["exceeds_noise"] is None or change is None:
        return "There are too few steps to tell whether the step time changed."
    if not step_ms["exceeds_noise"]:
        return "The step times differ by no more than the noise."
    return f"A step of B takes {wording.percent(abs(change))} {'more' if change > 0 else 'less'} time."


def _figures(comparison: Json) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("A", "B", "Change", "Noise", ""):
        table.add_column(title, justify="right")
    for title, key, digits in _FIGURES:
        figure = comparison[key]
        if figure["a"] is None and figure["b"] is None:
            continue
        change, noise = figure["change_fraction"], figure["noise"]
        table.add_row(
            title,
            *(_number(figure[side], digits) for side in "ab"),
            wording.MISSING if change is None else f"{change:+.1%}",
            wording.percent(ratio(noise, figure["a"]) if noise is not None and figure["a"] else None),
            _VERDICTS[figure["exceeds_noise"]],
        )
    return table


def _phases(comparison: Json) -> Table:
    caption = "A -> B, in ms per step; * is beyond noise. Communication includes waiting."
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption)
    for title in ("Stage", *_PHASE_TITLES, "Peak GiB"):
        table.add_column(title, justify="right", overflow="fold")
    stages = comparison["stages"] if len(comparison["stages"]) > 1 else []
    for stage in (*stages, comparison["all_stages"]):
        figures = [stage[f"{phase}_ms"] for phase in PHASES]
        peaks = {side: peak and peak / 2**30 for side, peak in stage["peak_memory_bytes"].items()}
        table.add_row(
            str(stage.get("stage", "all")),
            *(_pair(figure) + (" *" if figure["exceeds_noise"] else "  ") for figure in figures),
            _pair(peaks),
        )
    return table


def _settings(comparison: Json) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Changed", "", "A", "B"):
        table.add_column(title, overflow="fold")
    for change in comparison["settings"]:
        cells = (change["group"], change["name"], _value(change["a"]), _value(change["b"]))
        table.add_row(*map(wording.printable, cells))
    return table


def _pair(figure: Json) -> str:
    if figure["a"] is None and figure["b"] is None:
        return wording.MISSING
    return " -> ".join(_number(figure[side], 1) for side in "ab")


def _number(value: float | None, digits: int) -> str:
    return wording.MISSING if value is None else f"{value:,.{digits}f}"


def _value(value: object) -> str:
    return "(unset)" if value is None else value if isinstance(value, str) else json.dumps(value)
