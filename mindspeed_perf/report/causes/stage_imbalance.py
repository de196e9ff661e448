"""`stage_imbalance` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.stage_imbalance import AdvisedSplit, NoSplit, StageImbalance
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.causes.description import Description, describe


@describe.register(StageImbalance)
def _stage_imbalance(heavy: StageImbalance, finding: Finding[Any]) -> Description:
    evidence = (
        f"Stage {finding.stage} computes for {max(heavy.compute_ms):,.1f} ms a step, "
        f"{heavy.factor:.2f} times the others' mean."
    )
    if heavy.one_replica:
        evidence += " It has one replica, so a device that was slow from the start would look the same."
    if heavy.may_be_routing:
        evidence += " Uneven routing to experts could also explain it."
    if heavy.even_gain_fraction is not None:
        evidence += f" Perfectly even stages would save {heavy.even_gain_fraction:.0%}."
    figures: Json = {
        "compute_ms": [round(ms, 3) for ms in heavy.compute_ms],
        "even_gain_fraction": float_or_none(heavy.even_gain_fraction, 4),
    }
    if isinstance(heavy.advised, AdvisedSplit):
        figures.update(layers=list(heavy.layers or ()), advised_layers=list(heavy.advised.split.layers))
        if heavy.advised.some_did_not_fit:
            evidence += " Splits that might not fit in memory were left out."
        if not heavy.layers_are_alike:
            evidence += " The layers differ in cost, so the split is a first try with no estimated gain."
    return Description(
        f"Heavy stage: stage {finding.stage}", evidence, _split_advice(heavy, finding), figures
    )


def _split_advice(heavy: StageImbalance, finding: Finding[Any]) -> str:
    stage, remedy, flag = f"stage {finding.stage}", finding.remedy, heavy.placement_flag
    convert = " Convert the checkpoint to the new split first." if remedy.convert_checkpoint else ""
    if heavy.advised is NoSplit.TRACE_WITHOUT_LAYERS:
        return (
            f"Move layers off {stage}. The trace does not say how many layers there are, "
            "so the estimated gain is for perfectly even stages."
        )
    if heavy.advised is NoSplit.LAYERS_UNKNOWN:
        how = f" by changing {flag}" if flag else ""
        return f"Move layers off {stage}{how}.{convert}"
    if heavy.advised is NoSplit.NO_FLAG_SUITS:
        how = flag or "a release that allows uneven stages"
        return f"Give {stage} fewer layers, with {how}; no split flag suits this launch.{convert}"
    if isinstance(heavy.advised, NoSplit):
        fits = "fits in the memory of the stages that would gain layers"
        need = fits if heavy.advised is NoSplit.NONE_FITS else "is better"
        return f"No whole-layer split that the stack accepts {need}. Lighten {stage}'s other work."
    instead = f" in place of {' and '.join(remedy.flags.remove)}" if remedy.flags.remove else ""
    return f"Pass {' '.join(remedy.flags.add)}{instead}.{convert}"
