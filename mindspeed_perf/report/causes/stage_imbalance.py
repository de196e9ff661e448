"""`stage_imbalance` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.advisor import NoAnswer
from mindspeed_perf.analysis.causes.splits import AdvisedSplit, NoSplit
from mindspeed_perf.analysis.causes.stage_imbalance import StageImbalance
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.causes.description import Description, describe, flags_sentence, peak_sentence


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
    # A split can gain more, as it also evens out the chunks and shortens the pipeline's start.
    if heavy.even_gain_fraction is not None and heavy.even_gain_fraction >= (finding.gain_fraction or 0):
        evidence += f" Perfectly even stages would save {heavy.even_gain_fraction:.0%}."
    figures: Json = {
        "compute_ms": [round(ms, 3) for ms in heavy.compute_ms],
        "even_gain_fraction": float_or_none(heavy.even_gain_fraction, 4),
    }
    if isinstance(heavy.advised, AdvisedSplit):
        prediction = heavy.advised.prediction
        advised_layers = prediction.configuration.placement.layers_by_stage
        figures.update(layers=list(heavy.advised.layers), advised_layers=list(advised_layers))
        if heavy.advised.some_did_not_fit:
            evidence += " Splits that might not fit in memory were left out."
        if not prediction.gain.low > 0:
            evidence += " This run cannot show that the split is surely faster, so it is a first try."
    return Description(
        f"Heavy stage: stage {finding.stage}", evidence, _split_advice(heavy, finding), figures
    )


def _split_advice(heavy: StageImbalance, finding: Finding[Any]) -> str:
    stage, remedy, advised = f"stage {finding.stage}", finding.remedy, heavy.advised
    if isinstance(advised, AdvisedSplit):
        return flags_sentence(remedy) + peak_sentence(remedy)
    convert = " Convert the checkpoint first." if remedy.convert_checkpoint else ""
    if isinstance(advised, NoAnswer):
        why = f" No split can be advised: {advised.reason.rstrip('.')}." if advised.reason else ""
        return f"Move layers off {stage}.{convert}{why}"
    if advised is NoSplit.TRACE_WITHOUT_LAYERS:
        return (
            f"Move layers off {stage}. The trace does not say how many layers there are, "
            "so the estimated gain is for perfectly even stages."
        )
    if advised is NoSplit.SLOW_STAGE:
        return f"Move layers off {stage}. A split can be advised once the slow ranks are fixed."
    if advised is NoSplit.NO_FLAG_SUITS:
        return f"Give {stage} fewer layers. No flag of this release can do that for this launch.{convert}"
    fits = "fits in the memory of the stages that would gain layers"
    need = fits if advised is NoSplit.NONE_FITS else "is better"
    return f"No whole-layer split that the stack accepts {need}. Lighten {stage}'s other work."
