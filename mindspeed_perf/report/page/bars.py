"""The bars of each stage's memory and compute, and of the experts' load. Widths are in percent."""

from __future__ import annotations

from mindspeed_perf.analysis.details.breakdown import Breakdown
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.report.details import PART_TITLES
from mindspeed_perf.report.wording import gibibytes, milliseconds

# In the order of PART_TITLES. Neighbours differ in lightness too.
_PART_COLOURS = ("#1b3f8b", "#6fb1fc", "#1f9d55", "#f2c94c", "#17a2b8", "#9b51e0", "#f2994a", "#98a2b3")
_MOST_EXPERT_LAYERS = 12


def memory_bars(summary: Summary) -> list[Json]:
    """Each stage's peaks, with their widths in percent. Empty where memory was not measured."""
    if not any(stage.peak_memory_bytes for stage in summary.stages):
        return []
    sizes = [
        {
            "allocated": stage.peak_memory_bytes or 0,
            "reserved": stage.peak_reserved_bytes or 0,
            "total": stage.total_memory_bytes or 0,
        }
        for stage in summary.stages
    ]
    full_width = max(max(own.values()) for own in sizes)
    return [
        {
            "stage": stage.stage,
            "allocated": gibibytes(stage.peak_memory_bytes),
            "reserved": gibibytes(stage.peak_reserved_bytes),
            "widths": {name: round(100 * size / full_width, 2) for name, size in own.items()},
        }
        for stage, own in zip(summary.stages, sizes)
    ]


def compute_bars(breakdown: Breakdown | None) -> Json | None:
    """Each stage's compute by part of the model, all on one scale."""
    stages = {} if breakdown is None else breakdown.stages
    times_ms = {
        number: {name: ms for name in PART_TITLES if (ms := (stage.compute_ms or {}).get(name))}
        for number, stage in stages.items()
    }
    full_ms = max((sum(parts.values()) for parts in times_ms.values()), default=0)
    if not full_ms > 0:
        return None
    colours = dict(zip(PART_TITLES, _PART_COLOURS))
    return {
        "legend": [
            {"label": title, "colour": colours[name]}
            for name, title in PART_TITLES.items()
            if any(name in parts for parts in times_ms.values())
        ],
        "stages": [
            {
                "stage": stage,
                "total": milliseconds(sum(parts.values()) or None),
                "shares": [
                    {
                        "label": f"{PART_TITLES[name]} {milliseconds(ms)}",
                        "colour": colours[name],
                        "fraction": ms / full_ms,
                    }
                    for name, ms in parts.items()
                ],
            }
            for stage, parts in times_ms.items()
        ],
    }


def expert_bars(breakdown: Breakdown | None) -> Json | None:
    """The MoE layers whose load is most uneven, in the order of the model."""
    stages = {} if breakdown is None else breakdown.stages
    layers = [
        {"stage": number, "layer": layer.layer or 0, "load": layer.expert_load}
        for number, stage in stages.items()
        for layer in stage.layers or ()
        if layer.expert_load
    ]
    if not layers:
        return None
    busiest = sorted(layers, key=lambda layer: -layer["load"])[:_MOST_EXPERT_LAYERS]
    full_load = max(2.0, busiest[0]["load"])
    return {
        "left_out": len(layers) - len(busiest),
        "even_width": round(100 / full_load, 2),
        "layers": [
            {**layer, "width": round(100 * layer["load"] / full_load, 2)}
            for layer in sorted(busiest, key=lambda layer: layer["layer"])
        ],
    }
