"""The tables of a comparison, as cells of text."""

from __future__ import annotations

import math
from typing import NamedTuple

from mindspeed_perf.analysis.accounting.parts import OUTSIDE_STEPS
from mindspeed_perf.analysis.changed_settings import ChangedSetting
from mindspeed_perf.analysis.compared_parts import ComparedParts
from mindspeed_perf.analysis.comparison import Comparison, Unit
from mindspeed_perf.analysis.difference import Difference
from mindspeed_perf.report.accounting import PART_TITLES
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.summary import PHASE_TITLES
from mindspeed_perf.report.wording import MISSING, NOISE_VERDICTS, number, percent, setting_value

SETTING_COLUMNS = ("Changed", "", "A", "B")
_MOST_ONE_SIDED_ROWS = 20
_LEAST_SHOWN = 0.0005


class FigureTable(NamedTuple):
    """It holds no text from the runs."""

    columns: tuple[str, ...]
    rows: list[list[str]]
    caption: str = ""


class Settings(NamedTuple):
    rows: list[list[str]]
    #: Titles, each with its arguments as `name=value`.
    lists: dict[str, list[str]]
    sentences: list[str]


def figure_tables(comparison: Comparison, parts: ComparedParts) -> list[FigureTable]:
    tables = _throughput(comparison), _step_parts(comparison, parts), _outside_steps(parts)
    return [table for table in (*tables, _phases(comparison)) if table.rows]


def _throughput(comparison: Comparison) -> FigureTable:
    figures = {"Tokens/s": comparison.tokens_per_second, "Samples/s": comparison.samples_per_second}
    if comparison.throughput is not None:
        if comparison.throughput.unit is Unit.SAMPLES:
            figures = dict(reversed(figures.items()))
        if (per_device := comparison.throughput_per_device) is not None:
            figures[f"{next(iter(figures))} per device"] = per_device
    figures["Step time, mean (ms)"] = comparison.step_ms
    rows = [[title, *_cells(each)] for title, each in figures.items() if (each.a, each.b) != (None, None)]
    return FigureTable(("", "A", "B", "Change", "Noise", ""), rows)


def _cells(figure: Difference) -> list[str]:
    digits = _digits(figure.a, figure.b)
    return [
        number(figure.a, digits),
        number(figure.b, digits),
        MISSING if figure.change_fraction is None else f"{figure.change_fraction:+.1%}",
        percent(figure.noise / figure.a) if figure.noise is not None and figure.a else MISSING,
        NOISE_VERDICTS[figure.exceeds_noise],
    ]


def _digits(*values: float | None) -> int:
    """Enough for the change to be seen in the figures."""
    least = min((value for value in values if value is not None and value > 0), default=1)
    return max(0, 3 - math.floor(math.log10(least)))


def _step_parts(comparison: Comparison, parts: ComparedParts) -> FigureTable:
    columns = ("Part of a step", "A (ms)", "B (ms)", "Change (ms)", "Of A's step")
    a_ms, b_ms, throughput = comparison.step_ms.a, comparison.step_ms.b, comparison.throughput
    if not a_ms or not b_ms:
        return FigureTable(columns, [])
    caption, scale = "The parts are estimates, and are not tested against the noise.", 1.0
    if throughput is not None and not throughput.is_same_work:
        scale = 1 / throughput.work_ratio
        caption += f" B's times are for as many {throughput.unit.value} as a step of A holds."
    pairs, missing = {}, []
    for part, title in PART_TITLES.items():
        before, after = (side.get(part) for side in parts.step_ms)
        if before is not None and after is not None:
            if max(before, after * scale) >= _LEAST_SHOWN * a_ms:
                pairs[title] = before, after * scale
        elif part not in OUTSIDE_STEPS:
            missing.append(title)
    pairs["Total"] = a_ms, b_ms * scale
    if missing:
        caption += f" Not measured apart in both runs: {', '.join(missing)}."
    digits = max(1, _digits(a_ms, b_ms * scale))
    rows = [
        [
            title,
            number(a, digits),
            number(b, digits),
            _signed(b - a, digits),
            _signed(100 * (b - a) / a_ms) + "%",
        ]
        for title, (a, b) in pairs.items()
    ]
    return FigureTable(columns, rows, caption)


def _outside_steps(parts: ComparedParts) -> FigureTable:
    rows = []
    for part in OUTSIDE_STEPS:
        a, b = (side[part] for side in parts.fractions)
        if max(a or 0.0, b or 0.0) >= _LEAST_SHOWN:
            change = MISSING if a is None or b is None else _signed(100 * (b - a))
            rows.append([PART_TITLES[part], percent(a), percent(b), change])
    caption = "Shares of each job's whole time. Throughput and step time leave these out."
    return FigureTable(("Outside the steps", "A", "B", "Change (points)"), rows, caption)


def _signed(value: float, digits: int = 1) -> str:
    return f"{round(value, digits) + 0.0:+,.{digits}f}"  # Adding zero turns -0.0 into 0.0.


def _phases(comparison: Comparison) -> FigureTable:
    caption = (
        "A -> B, in ms per step and rank; * is beyond noise. "
        "Unlike the parts above, communication and the optimizer include waiting."
    )
    if comparison.a.layout.has_compute_groups or comparison.b.layout.has_compute_groups:
        caption += " The communication of TP, CP and EP is in compute."
    rows = []
    stages = comparison.stages if len(comparison.stages) > 1 else []
    for stage in (*stages, comparison.all_stages):
        cells = ["all" if stage.stage is None else str(stage.stage)]
        for phase in PHASE_TITLES:
            figure = stage.phase_ms[phase]
            cells.append(_pair(figure.a, figure.b) + (" *" if figure.exceeds_noise else "  "))
        rows.append([*cells, _pair(*stage.peak_memory_bytes, unit=2**30)])
    return FigureTable(("Stage", *PHASE_TITLES.values(), "Peak GiB"), rows, caption)


def _pair(a: float | None, b: float | None, unit: int = 1) -> str:
    if a is None and b is None:
        return MISSING
    return " -> ".join(MISSING if value is None else number(value / unit, 1) for value in (a, b))


def settings(comparison: Comparison) -> Settings:
    changes, lists, sentences = comparison.settings, {}, []
    if not changes:
        same = "recorded settings" if comparison.has_every_argument else "settings that both runs recorded"
        sentences.append(f"The {same} are the same.")
    if comparison.arguments_not_compared:
        arguments = counted(len(comparison.arguments_not_compared), "argument")
        sentences.append(f"Not compared: {arguments} that only one run recorded. --json names them.")
    one_sided = [each for each in changes if each.group == "arguments" and None in (each.a, each.b)]
    # Another release of Megatron adds hundreds of arguments, which would bury those that changed.
    if len(one_sided) > _MOST_ONE_SIDED_ROWS:
        changes = [each for each in changes if each not in one_sided]
        only_a = [f"{each.name}={setting_value(each.a)}" for each in one_sided if each.b is None]
        only_b = [f"{each.name}={setting_value(each.b)}" for each in one_sided if each.a is None]
        for label, own in (("A", only_a), ("B", only_b)):
            if own:
                lists[f"{counted(len(own), 'argument')} set only in {label}:"] = own
    return Settings(list(map(_setting_row, changes)), lists, sentences)


def _setting_row(change: ChangedSetting) -> list[str]:
    return [change.group, change.name, setting_value(change.a), setting_value(change.b)]
