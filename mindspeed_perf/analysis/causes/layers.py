"""How a run's layers lie on its stages, and which other splits its stack accepts, as flags."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from mindspeed_perf.analysis.sources.step_table import StepTable

_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
# These place layers in ways that neither kind of flag can be combined with.
_OTHER_PLACEMENTS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "standalone_embedding_stage",
    "noop_layers",
    "pipeline_num_transformer_layers",
    "hybrid_layer_pattern",
)
_MOST_LAYERS = 1024


class Split(NamedTuple):
    layers: tuple[int, ...]
    flags: list[str]
    #: Flags of the recorded launch that must go.
    replaces: str = ""


def whole(run: StepTable, name: str) -> int | None:
    value = run.arguments.get(name)
    return value if isinstance(value, int) and 0 < value < 2**31 else None


def accepts(run: StepTable, name: str) -> bool:
    names = run.header.accepts
    return isinstance(names, list) and name in names


def other_placement(run: StepTable) -> str | None:
    """The flag that places the layers, if it is one that we cannot vary."""
    name = next((name for name in _OTHER_PLACEMENTS if run.arguments.get(name)), None)
    return None if name is None else "--" + name.replace("_", "-")


def layers_per_stage(run: StepTable) -> tuple[int, ...] | None:
    total, stages = whole(run, "num_layers"), run.ranks[0].stages
    if (
        total is None
        or total > _MOST_LAYERS
        or other_placement(run)
        or any(p.stage >= stages for p in run.ranks)
    ):
        return None
    listed = run.arguments.get("num_layer_list")
    if listed:
        words = [
            str(word).strip() for word in (listed if isinstance(listed, list) else str(listed).split(","))
        ]
        layers = [int(word) for word in words if word.isdecimal() and len(word) < 5]
    else:
        first, last = ([count] if count else [] for count in (whole(run, _FIRST), whole(run, _LAST)))
        middle = stages - len(first) - len(last)
        layers = [*first, *[(total - sum(first + last)) // max(middle, 1)] * middle, *last]
    return tuple(layers) if len(layers) == stages and sum(layers) == total and min(layers) > 0 else None


def layers_are_alike(run: StepTable) -> bool:
    arguments = run.arguments
    mixed_experts = arguments.get("num_experts") and (
        arguments.get("first_k_dense_replace") or arguments.get("moe_layer_freq") not in (None, 1, -1, "1")
    )
    recomputes_some = arguments.get("recompute_method") == "block"
    hybrid = arguments.get("is_hybrid_model") or arguments.get("hybrid_override_pattern")
    return not (mixed_experts or recomputes_some or hybrid)


def is_mindspeed_llm(run: StepTable) -> bool:
    """Not told by --num-layer-list: MindSpeed alone has a flag of that name, for its pipeline tuner."""
    return bool(run.header.versions.get("mindspeed_llm"))


def needs_conversion(run: StepTable) -> bool:
    """Only a distributed checkpoint loads into another split."""
    return run.arguments.get("ckpt_format") not in ("torch_dist", "zarr", "fsdp_dtensor") or is_mindspeed_llm(
        run
    )


def recomputed_together(run: StepTable) -> int:
    """A chunk must hold whole groups of this many layers. Another count passes the checks, then crashes."""
    uniform = run.arguments.get("recompute_method") == "uniform"
    return (whole(run, "recompute_num_layers") or 1) if uniform else 1


def accepted_splits(
    run: StepTable, layers: tuple[int, ...], extra_layers: list[float], room: list[int]
) -> Iterator[Split]:
    """`extra_layers` is each stage's other work, counted in layers. `room` guides a split that is free."""
    group = run.chunks * recomputed_together(run)
    if run.schedule not in ("1f1b", "interleaved") or any(count % group for count in layers):
        return
    if is_mindspeed_llm(run):
        if run.chunks == 1:
            for split in _free_splits(sum(layers), group, extra_layers, room):
                yield split._replace(replaces=_given_flags(run, _FIRST, _LAST))
    elif accepts(run, _FIRST) and (run.chunks == 1 or accepts(run, "num_virtual_stages_per_pipeline_rank")):
        yield from _end_splits(run, sum(layers), len(layers), group)


def _end_splits(run: StepTable, total: int, stages: int, group: int) -> Iterator[Split]:
    """Megatron's flags size the two end stages, and the others share the rest."""
    interleaving = ["--num-virtual-stages-per-pipeline-rank", str(run.chunks)] * (run.chunks > 1)
    # Given both ends and no stage between them, 0.12 divides by zero.
    has_middle = stages > 2
    replaces = _given_flags(run, "num_layers_per_virtual_pipeline_stage", *([] if has_middle else [_LAST]))
    for first in range(group, total, group):
        for each in range(group, total // (stages - 2), group) if has_middle else (0,):
            last = total - first - each * (stages - 2)
            if last > 0:
                flags = [_flag(_FIRST), str(first), *[_flag(_LAST), str(last)] * has_middle, *interleaving]
                yield Split((first, *[each] * (stages - 2), last), flags, replaces)


def _given_flags(run: StepTable, *names: str) -> str:
    return " and ".join(_flag(name) for name in names if whole(run, name))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _free_splits(total: int, group: int, extra_layers: list[float], room: list[int]) -> Iterator[Split]:
    """Each group of layers goes to the lightest stage. Near ties go once early, once late."""
    for lean in (0.02, -0.02):
        layers = [group] * len(extra_layers)
        for _ in range(total // group - len(layers)):
            roomy = [stage for stage, count in enumerate(layers) if count + group <= room[stage]]
            loads = {stage: layers[stage] + extra_layers[stage] + lean * stage for stage in roomy}
            layers[min(loads, key=loads.__getitem__)] += group
        yield Split(tuple(layers), ["--num-layer-list", ",".join(map(str, layers))])
