"""Where the time went, MFU, goodput and the user's timers: their words and their JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import NamedTuple

from mindspeed_perf.analysis.accounting import time_fractions
from mindspeed_perf.analysis.accounting.efficiency import Efficiency
from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.report.details import DetailTable
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import milliseconds, number, percent
from mindspeed_perf.stacks.launch_options import flag_of

#: In the order of the bar: work in green, transfers in blue, waiting in warm colours, the rest in others.
_TITLES_AND_COLOURS = {
    Part.COMPUTE: ("Compute", "#1f9d55"),
    Part.RECOMPUTE: ("Recomputation", "#8fd19e"),
    Part.OPTIMIZER: ("Optimizer", "#14633a"),
    Part.COMMUNICATION_TP: ("TP transfers", "#2f6fde"),
    Part.COMMUNICATION_CP: ("CP transfers", "#a9c5f5"),
    Part.COMMUNICATION_EP: ("EP transfers", "#17a2b8"),
    Part.COMMUNICATION_PP: ("PP transfers", "#1b3f8b"),
    Part.COMMUNICATION_DP: ("DP transfers", "#6fb1fc"),
    Part.BUBBLE: ("Pipeline bubble", "#f2c94c"),
    Part.STRAGGLER_WAIT: ("Waiting for stragglers", "#d92d20"),
    Part.DATA_WAIT: ("Data wait", "#f2994a"),
    Part.HOST_WORK: ("Host work", "#a0522d"),
    Part.CHECKPOINT: ("Checkpoints", "#9b51e0"),
    Part.EVALUATION: ("Evaluation", "#d9b8f5"),
    Part.STARTUP: ("Start-up", "#f49ac1"),
    Part.RESTARTS: ("Restarts", "#a3195b"),
    Part.UNEXPLAINED: ("Unexplained", "#98a2b3"),
}
PART_TITLES = {part: title for part, (title, _) in _TITLES_AND_COLOURS.items()}
_LEAST_SHOWN = 0.0005
_MOST_TIMERS_SHOWN = 10


class Share(NamedTuple):
    title: str
    colour: str
    fraction: float

    @property
    def label(self) -> str:
        return f"{self.title} {percent(self.fraction)}"


class TimeBar(NamedTuple):
    shares: list[Share]
    #: A sentence, or nothing.
    not_measured: str


def time_bar(summary: Summary, diagnosis: Diagnosis) -> TimeBar | None:
    fractions = time_fractions(summary.job_time, diagnosis.step_parts_ms)
    if fractions is None:
        return None
    shares, missing = [], []
    for part, (title, colour) in _TITLES_AND_COLOURS.items():
        fraction = fractions[part]
        if fraction is None:
            missing.append(title)
        elif fraction >= _LEAST_SHOWN:
            shares.append(Share(title, colour, fraction))
    return TimeBar(shares, f"Not measured apart: {', '.join(missing)}." if missing else "")


def efficiency_figures(summary: Summary) -> list[tuple[str, str]]:
    """Labels with their texts."""
    rows = []
    if summary.efficiency.tflops_per_device is not None and summary.device != "cpu":
        rows.append(("MFU", _mfu(summary.efficiency)))
    if summary.job_time.goodput_fraction is not None:
        rows.append(
            ("Goodput", f"{percent(summary.job_time.goodput_fraction)} of the time is in steps that count")
        )
    return rows


def _mfu(efficiency: Efficiency) -> str:
    achieved = f"{number(efficiency.tflops_per_device, 1)} TFLOPS per device"
    if efficiency.peak_tflops is None:
        text = f"unknown: {achieved}; give the device's peak with --peak-tflops"
    else:
        source = f"the bf16 peak of {efficiency.peak_of_device}" if efficiency.peak_of_device else "as given"
        text = f"{percent(efficiency.mfu_fraction)}: {achieved}, of {efficiency.peak_tflops:,g} ({source})"
        if efficiency.has_higher_peak:
            text += "; the peak for FP8 or FP4 is higher"
    if efficiency.overstated_by:
        flags = " and ".join(map(flag_of, efficiency.overstated_by))
        text += f"; too high, since with {flags} the device does less than is counted"
    return text


def timer_tables(summary: Summary) -> list[DetailTable]:
    if not summary.timers:
        return []
    rows = [
        [
            timer.name,
            f"{timer.calls:.3g}",
            milliseconds(timer.host_ms),
            milliseconds(timer.device_ms),
            str(timer.rank),
        ]
        for timer in summary.timers[:_MOST_TIMERS_SHOWN]
    ]
    caption = "Means per step, on the rank that takes longest."
    if len(summary.timers) > len(rows):
        caption += f" --json has {counted(len(summary.timers) - len(rows), 'more timer')}."
    return [DetailTable("Your timers", ["Timer", "Calls", "Host", "Device", "Rank"], rows, caption)]


def accounting_json(summary: Summary, diagnosis: Diagnosis) -> Json:
    fractions, efficiency = time_fractions(summary.job_time, diagnosis.step_parts_ms), summary.efficiency
    by_key = None
    if fractions is not None:
        by_key = {part.value: float_or_none(fraction, 9) for part, fraction in fractions.items()}
    return {
        "time_fractions": by_key,
        "goodput_fraction": float_or_none(summary.job_time.goodput_fraction),
        "tflops_per_device": float_or_none(efficiency.tflops_per_device, 12),
        "peak_tflops": efficiency.peak_tflops,
        "mfu_fraction": float_or_none(efficiency.mfu_fraction, 12),
        "flops_overstated_by": list(map(flag_of, efficiency.overstated_by)),
        "timers": [asdict(timer) for timer in summary.timers],
    }
