"""Where the parts of a model chunk are among its modules, in core and legacy models."""

from __future__ import annotations

from typing import Any, NamedTuple


class Layer(NamedTuple):
    #: Megatron's `layer_number`, from 1 and over all stages; -1 if it has none.
    number: int
    module: Any
    mlp: Any
    #: The routed experts, in an MoE layer.
    experts: Any


class Chunk(NamedTuple):
    """What a chunk lacks is None."""

    #: Without the wrappers for data parallelism and half precision.
    model: Any
    embedding: Any
    layers: list[Layer]
    mtp: Any
    #: On the last stage, the module after which the output layer and the loss come.
    before_output: Any
    output_layer: Any

    @property
    def is_recognised(self) -> bool:
        return bool(self.layers) or self.embedding is not None or self.before_output is not None


def read_chunk(model: Any) -> Chunk:
    while _child(model, "module") is not None:
        model = model.module
    language_model = _child(model, "language_model", default=model)
    block = _child(language_model, "decoder", default=_child(language_model, "encoder"))
    modules = _child(block, "layers", default=())
    layers = [
        Layer(getattr(module, "layer_number", -1), module, module.mlp, _child(module.mlp, "experts"))
        for module in modules
        if _child(module, "self_attention") is not None and _child(module, "mlp") is not None
    ]
    mtp = _child(language_model, "mtp")
    ends_the_model = getattr(language_model, "post_process", False)
    return Chunk(
        model=model,
        embedding=_child(language_model, "embedding"),
        layers=layers,
        mtp=mtp,
        before_output=(block if mtp is None else mtp) if ends_the_model else None,
        output_layer=_child(language_model, "output_layer"),
    )


def hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The input of a layer, an MLP or the experts."""
    return args[0] if args else kwargs.get("hidden_states")


def _child(module: Any, name: str, default: Any = None) -> Any:
    child = getattr(module, "_modules", {}).get(name)
    return default if child is None else child
