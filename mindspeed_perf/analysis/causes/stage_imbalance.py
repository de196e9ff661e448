"""A stage with more work than the others, and the split of layers that would even them out."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes import layers as layering
from mindspeed_perf.analysis.causes.case import Case, Finding, step_noise
from mindspeed_perf.analysis.causes.layers import Split
from mindspeed_perf.analysis.numbers import largest, median, smallest
from mindspeed_perf.analysis.simulation.model import group_ids, group_means
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

_LEAST_EXCESS = 1.05
_MUCH_EXTRA_WORK = 3
_REPLAYED_SPLITS = 6
_USABLE_MEMORY = 0.95
_LEAST_SPLIT_GAIN = 0.01


def find(case: Case, slow_ranks: list[int]) -> list[Finding]:
    stages = case.run.ranks[0].stages
    if stages < 2 or set(case.unit_stage) != set(range(stages)):
        return []
    by_step = _stage_compute_ms(case)
    compute_ms = np.asarray(median(by_step, axis=0))
    heavy = int(np.argmax(compute_ms))
    excess = np.log(by_step[:, heavy] / np.delete(by_step, heavy, 1).mean(axis=1))
    columns = np.flatnonzero(case.stage_of == heavy)
    if not median(excess) >= max(np.log(_LEAST_EXCESS), 2 * step_noise(excess)):
        return []
    if set(case.ranks(columns)) <= set(slow_ranks) or case.retrying[columns].all():
        return []
    even_gain = _price(case, compute_ms, np.full(stages, compute_ms.mean()), None)
    rough = (compute_ms[heavy] - compute_ms.mean()) / case.step_ms if even_gain is None else even_gain
    if not rough >= case.least_gain:
        # With few microbatches, moving work gains little, yet much extra work is still worth naming.
        lightened_ms = np.minimum(compute_ms, np.delete(compute_ms, heavy).max())
        if not (_price(case, compute_ms, lightened_ms, None) or 0) >= _MUCH_EXTRA_WORK * case.least_gain:
            return []

    factor = float(np.exp(median(excess)))
    evidence = (
        f"Stage {heavy} computes for {compute_ms[heavy]:,.1f} ms a step, {factor:.2f} times the others' mean."
    )
    if (case.unit_stage == heavy).sum() == 1:
        evidence += " It has one replica, so a device that was slow from the start would look the same."
    if case.is_moe:
        evidence += " Uneven routing to experts could also explain it."
    figures = {
        "compute_ms": compute_ms.round(3).tolist(),
        "even_gain_fraction": even_gain and round(even_gain, 4),
    }
    finding = Finding(
        "stage_imbalance", case.ranks(columns), heavy, None, evidence, "", figures, rough_gain=rough
    )
    _advise(case, finding, compute_ms, even_gain)
    return [finding]


def _stage_compute_ms(case: Case) -> Array:
    """By step and stage. The replicas' lower median, so that a slow rank does not weigh on its stage."""
    stages = []
    for stage in range(case.run.ranks[0].stages):
        units = case.unit_compute_ms[:, case.unit_stage == stage]
        typical = np.argsort(median(units, axis=0))[(units.shape[1] - 1) // 2]
        own_ms = units[:, typical] if units.shape[1] < 4 else median(units, axis=1)
        stages.append(own_ms + _loss_work_ms(case, stage))
    return np.stack(stages, 1)


def _loss_work_ms(case: Case, stage: int) -> float:
    """A step's time in the loss function, without the wait for other replicas."""
    model = case.model
    if model is not None and (model.kind == SpanKind.LOSS).any():
        events = (model.kind == SpanKind.LOSS) & (case.stage_of[model.column] == stage)
        return float(median(model.delays[events].sum(axis=0)) / (case.stage_of == stage).sum())
    # The replica that comes last waits least.
    least_ms = smallest(case.column("loss_function_ms")[:, case.stage_of == stage], axis=1)
    return float(np.nan_to_num(median(least_ms)))


def _advise(case: Case, finding: Finding, compute_ms: Array, even_gain: float | None) -> None:
    run, heavy = case.run, finding.stage
    layers = layering.layers_per_stage(run)
    conversion = " Convert the checkpoint to the new split first." if layering.needs_conversion(run) else ""
    if run.trace is not None:
        finding.gain_fraction = even_gain
        finding.advice = (
            f"Move layers off stage {heavy}. The trace does not say how many layers there are, "
            "so the price is for perfectly even stages."
        )
        return
    if even_gain is not None:
        finding.evidence += f" Perfectly even stages would save {even_gain:.0%}."
    if layers is None:
        flag = layering.other_placement(run)
        finding.advice = f"Move layers off stage {heavy}{f' by changing {flag}' if flag else ''}.{conversion}"
        return

    per_layer = compute_ms / np.array(layers)
    layer_ms = float(np.median(per_layer[1:-1]) if len(layers) > 2 else per_layer.min())
    extra_ms = compute_ms - layer_ms * np.array(layers)
    room = _room(case, layers)
    splits = list(layering.accepted_splits(run, layers, (extra_ms / layer_ms).tolist(), room))
    if not splits:
        how = (
            "with --noop-layers"
            if layering.is_mindspeed_llm(run)
            else "with a release that allows uneven stages"
        )
        finding.advice = (
            f"Give stage {heavy} fewer layers, {how}; no split flag suits this launch.{conversion}"
        )
        return

    def loads(split: Split) -> Array:
        return np.asarray(extra_ms + layer_ms * np.array(split.layers))

    better = [split for split in splits if loads(split).max() < compute_ms.max() - 1e-6 * layer_ms]
    fitting = [split for split in better if np.all(np.array(split.layers) <= room)]
    fitting.sort(key=lambda split: sorted(loads(split), reverse=True))
    priced = [
        (_price(case, compute_ms, loads(split), layer_ms), split) for split in fitting[:_REPLAYED_SPLITS]
    ]
    gain, best = max(priced, key=lambda pair: pair[0] or 0.0, default=(None, None))
    if best is None or (gain is not None and gain < _LEAST_SPLIT_GAIN):
        obstacle = (
            "fits in the memory of the stages that would gain layers"
            if len(better) > len(fitting)
            else "is better"
        )
        finding.advice = (
            f"No whole-layer split that the stack accepts {obstacle}. Lighten stage {heavy}'s other work."
        )
        return
    finding.flags = best.flags
    finding.figures.update(layers=list(layers), advised_layers=list(best.layers))
    if len(better) > len(fitting):
        finding.evidence += " Splits that might not fit in memory were left out."
    if layering.layers_are_alike(run):
        finding.gain_fraction = gain
    else:
        finding.evidence += " The layers differ in cost, so the split is a first try and has no price."
    instead = f" in place of {best.replaces}" if best.replaces else ""
    finding.advice = f"Pass {' '.join(best.flags)}{instead}.{conversion}"


def _room(case: Case, layers: tuple[int, ...]) -> list[int]:
    """The most layers that each stage can hold, as if all its memory grew with them, which errs safely."""
    room = [sum(layers)] * len(layers)
    for place, peak in zip(case.run.ranks, largest(case.column("peak_allocated_bytes"), axis=0)):
        if place.total_bytes and peak > 0:
            fitting = int(layers[place.stage] * max(1, _USABLE_MEMORY * place.total_bytes / peak))
            room[place.stage] = min(room[place.stage], fitting)
    return room


def _price(case: Case, compute_ms: Array, new_ms: Array, layer_ms: float | None) -> float | None:
    """With `layer_ms`, whole layers move; without, each stage's work is scaled."""
    model = case.model
    if model is None:
        return None
    events, work_ms = case.compute
    stage = case.stage_of[model.column[events]]
    if layer_ms is None:
        return case.price(events, work_ms * (1 - new_ms / compute_ms)[stage, None])
    # A layer's forward and backward share its cost as they do on the stage with the least other work.
    lightest = stage == np.argmin(compute_ms / np.array(layering.layers_per_stage(case.run)))
    typical_ms = work_ms.mean(axis=1)
    share = np.zeros(len(events))
    for kind in np.unique(model.kind[events]):
        share[model.kind[events] == kind] = typical_ms[lightest & (model.kind[events] == kind)].mean()
    share /= (
        group_means(group_ids(model.column[events]), share)
        * np.bincount(model.column[events])[model.column[events]]
    )
    return case.price(events, ((compute_ms - new_ms)[stage] * share)[:, None])
