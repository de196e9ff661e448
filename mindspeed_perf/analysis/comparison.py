"""What changed between two runs, and whether each difference exceeds the noise."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis import summary
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, median, ratio
from mindspeed_perf.analysis.sources.rank_log import Array, Json
from mindspeed_perf.analysis.sources.step_table import StepTable

PHASES = ("compute", "data", "communication", "optimizer")
FEWEST_STEPS = 10
#: The chance that noise within the runs raises any alarm, shared among all the figures compared.
FALSE_ALARMS = 0.05
#: Two launches of one job differ a little for their whole length, which no number of steps reveals.
BETWEEN_LAUNCHES = 0.02
# Short phases are bound by the host, and differ between launches by more than their share.
_LEAST_SHARE_OF_STEP = 0.005
_FEWEST_BLOCKS, _MOST_BLOCKS, _STEPS_PER_BLOCK = 5, 10, 20
_MOST_MEMORY = 0.9


@dataclass
class _Side:
    run: StepTable
    rows: Array

    def __post_init__(self) -> None:
        self.summary = summary.summarize(self.run, self.rows)
        self.step_ms = summary.step_times_ms(self.run, self.rows)
        self._phases = summary.phases(self.run, self.rows)
        self._stage_of = np.array([place.stage for place in self.run.ranks])
        self.batch_sizes = median(self.run.table["batch_size"][self.rows], axis=1)

    def phase_ms(self, phase: str, stage: int | None) -> Array:
        values = self._phases[phase]
        return np.asarray(mean(values if stage is None else values[:, self._stage_of == stage], axis=1))

    def peak_bytes(self, stage: int | None) -> float | None:
        peaks = [
            entry["peak_memory_bytes"] or math.nan
            for entry in self.summary["stages"]
            if stage in (None, entry["stage"])
        ]
        return float_or_none(largest(peaks))

    def rate(self, amounts: Array) -> Array:
        """A series with the mean and, to first order, the error of the total amount over the total time."""
        both = np.isfinite(amounts) & np.isfinite(self.step_ms)
        amounts, seconds = amounts[both], self.step_ms[both] / 1e3
        rate = ratio(amounts.sum(), seconds.sum())
        return np.asarray(rate + (amounts - rate * seconds) * ratio(1, mean(seconds)))

    def facts(self) -> dict[str, Json]:
        header = self.run.header
        layout = {"ranks": self.run.ranks[0].world_size, "schedule": self.run.schedule}
        return {
            "layout": {**layout, **self.summary["layout"]},
            "device": {
                "kind": header.device_kind,
                "name": header.device_name,
                "total_bytes": header.place.total_bytes,
            },
            **{group: getattr(self.run.header, group) for group in ("versions", "arguments", "settings")},
        }


def compare(run_a: StepTable, rows_a: Array, run_b: StepTable, rows_b: Array) -> Json:
    a, b = _Side(run_a, rows_a), _Side(run_b, rows_b)
    same_pipeline = run_a.ranks[0].stages == run_b.ranks[0].stages
    stages = sorted({place.stage for place in run_a.ranks + run_b.ranks}) if same_pipeline else []
    # Half for the step as a whole, whose three figures move together, and half for its parts.
    whole_risk, part_risk = FALSE_ALARMS / 2, FALSE_ALARMS / 2 / (len(PHASES) * (len(stages) + 1))
    step_ms = largest([mean(a.step_ms), mean(b.step_ms)])

    def parts(stage: int | None) -> Json:
        figures = {}
        for phase in PHASES:
            # Communication holds the waiting, so it takes up whatever any other rank gains or loses.
            share = BETWEEN_LAUNCHES if phase == "communication" else _LEAST_SHARE_OF_STEP
            series = a.phase_ms(phase, stage), b.phase_ms(phase, stage)
            figures[f"{phase}_ms"] = _difference(*series, part_risk, least=share * step_ms)
        return {**figures, "peak_memory_bytes": {"a": a.peak_bytes(stage), "b": b.peak_bytes(stage)}}

    tokens = [side.rate(summary.step_tokens(side.run, side.rows)) for side in (a, b)]
    return {
        "runs": {
            label: {"title": side.run.title, "analysed_steps": side.summary["analysed_steps"]}
            for label, side in (("a", a), ("b", b))
        },
        "settings": _changed_settings(a.facts(), b.facts()),
        "step_ms": _difference(a.step_ms, b.step_ms, whole_risk),
        "samples_per_second": _difference(a.rate(a.batch_sizes), b.rate(b.batch_sizes), whole_risk),
        "tokens_per_second": _difference(tokens[0], tokens[1], whole_risk),
        "all_stages": parts(None),
        "stages": [{"stage": stage, **parts(stage)} for stage in stages],
        "notes": _notes(a, b, same_pipeline),
    }


def _changed_settings(a: dict[str, Json], b: dict[str, Json]) -> list[Json]:
    changes = []
    for group in a:
        for name in sorted({*a[group], *b[group]}):
            before, after = _strict(a[group].get(name)), _strict(b[group].get(name))
            if before != after:
                changes.append({"group": group, "name": name, "a": before, "b": after})
    return changes


def _strict(value: object) -> object:
    """With NaN and infinity as text: JSON has no such numbers, and NaN would differ from itself."""
    return json.loads(json.dumps(value), parse_constant=str)


def _notes(a: _Side, b: _Side, same_pipeline: bool) -> list[str]:
    notes = []
    for label, side in (("A", a), ("B", b)):
        notes += [f"{label}: {note}" for note in side.summary["notes"]]
        if len(side.rows) < FEWEST_STEPS:
            notes.append(
                f"{label} has too few steps to tell a change from noise: "
                f"{len(side.rows)} analysed, and it takes {FEWEST_STEPS}."
            )
    if not same_pipeline:
        notes.append("The runs have different numbers of stages, so phases are compared over all stages.")
    if abs(median(a.batch_sizes) - median(b.batch_sizes)) > 0:
        notes.append("The batch sizes differ, so go by throughput and not by step time.")
    return notes


def _difference(a: Array, b: Array, risk: float, least: float = 0.0) -> Json:
    """`noise` is how far the two means could be apart with nothing changed."""
    a, b = a[np.isfinite(a)], b[np.isfinite(b)]
    before, after = mean(a), mean(b)
    noise = math.nan
    if min(len(a), len(b)) >= FEWEST_STEPS:
        steady = largest([least, BETWEEN_LAUNCHES * max(abs(before), abs(after))])
        noise = _margin(a, b, risk) + steady
    return {
        "a": float_or_none(before),
        "b": float_or_none(after),
        "difference": float_or_none(after - before),
        "change_fraction": float_or_none(ratio(after - before, before)),
        "noise": float_or_none(noise),
        "exceeds_noise": bool(abs(after - before) > noise) if math.isfinite(noise) else None,
    }


def _margin(a: Array, b: Array, risk: float) -> float:
    """Half of Welch's interval for the difference of two means."""
    (variance_a, freedom_a), (variance_b, freedom_b) = _variance_of_mean(a), _variance_of_mean(b)
    variance = variance_a + variance_b
    if not variance > 0:
        return 0.0
    freedom = 1 / ((variance_a / variance) ** 2 / freedom_a + (variance_b / variance) ** 2 / freedom_b)
    return student_quantile(1 - risk / 2, freedom) * math.sqrt(variance)


def _variance_of_mean(series: Array) -> tuple[float, int]:
    """With its degrees of freedom. Neighbouring steps are alike, so long blocks of them are the samples."""
    blocks = min(max(len(series) // _STEPS_PER_BLOCK, _FEWEST_BLOCKS), _MOST_BLOCKS)
    by_blocks = np.var([block.mean() for block in np.array_split(series, blocks)], ddof=1) / blocks
    # A short run's blocks are too short to be independent; there, go by how much a step remembers.
    centred = series - series.mean()
    memory = np.nan_to_num(ratio(centred[1:] @ centred[:-1], centred @ centred))
    memory = np.clip(memory + (1 + 3 * memory) / len(series), 0, _MOST_MEMORY)  # Kendall's correction.
    by_memory = series.var(ddof=1) / len(series) * (1 + memory) / (1 - memory)
    return float(max(by_blocks, by_memory)), blocks - 1


def student_quantile(probability: float, freedom: float) -> float:
    """For probabilities above a half. With t = sqrt(freedom) tan(angle), the density is a cosine's power."""
    edges = np.linspace(0, math.pi / 2, 4097)
    mass = np.cumsum(np.append(0, np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(2 * probability - 1, mass / mass[-1], edges))
