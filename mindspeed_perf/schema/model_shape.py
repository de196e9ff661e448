"""The size of the model that a run trains."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any, Mapping

_LARGEST_SIZE = 2**40
_FLAGS = ("gated_linear_unit", "untie_embeddings_and_output_weights", "multi_latent_attention")
# One model can be trained with other values of these: they follow the layout or the stage of training.
_NOT_THE_MODEL = ("seq_length", "padded_vocab_size", "moe_router_topk", "num_layers", "noop_layers")


@dataclasses.dataclass(frozen=True)
class ModelShape:
    """None is a value that the run did not record."""

    num_layers: int | None = None
    #: How many of those layers are empty, and only even out the pipeline.
    noop_layers: int | None = None
    hidden_size: int | None = None
    ffn_hidden_size: int | None = None
    num_attention_heads: int | None = None
    #: As many as the heads, without grouped-query attention.
    num_query_groups: int | None = None
    kv_channels: int | None = None
    seq_length: int | None = None
    vocab_size: int | None = None
    padded_vocab_size: int | None = None
    gated_linear_unit: bool | None = None
    untie_embeddings_and_output_weights: bool | None = None
    multi_latent_attention: bool | None = None
    #: Zero without multi-token prediction.
    mtp_num_layers: int | None = None
    #: Zero in a dense model.
    num_experts: int | None = None
    moe_router_topk: int | None = None
    moe_ffn_hidden_size: int | None = None
    moe_shared_expert_intermediate_size: int | None = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> ModelShape:
        """A value of the wrong type is left unknown."""
        fields: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            value = values.get(field.name)
            if field.name in _FLAGS:
                fields[field.name] = value if isinstance(value, bool) else None
            else:
                fields[field.name] = value if type(value) is int and 0 <= value < _LARGEST_SIZE else None
        return cls(**fields)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> ModelShape:
        """From a `run` line of either format."""
        model, arguments = header.get("model"), header.get("arguments")
        if isinstance(model, dict):
            return cls.from_values(model)
        if not isinstance(arguments, dict) or "num_layers" not in arguments:
            return cls()
        # Format 1 leaves out what is unset, and does not say whether its query groups are in use.
        values = {"num_experts": 0, "mtp_num_layers": 0, **arguments, "num_query_groups": None}
        values["gated_linear_unit"] = arguments.get("swiglu") or None
        values["noop_layers"] = count_listed(arguments.get("noop_layers"))
        return cls.from_values(values)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def is_another_model_than(self, other: ModelShape) -> bool:
        """Only values that both runs recorded can tell."""
        own, others = self._identity(), other._identity()
        return any(own[name] != others[name] for name in own.keys() & others.keys())

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._identity(), sort_keys=True).encode()).hexdigest()[:6]

    def _identity(self) -> dict[str, Any]:
        identity = {name: value for name, value in self.to_json().items() if name not in _NOT_THE_MODEL}
        if self.num_layers is not None:
            identity["real_layers"] = self.num_layers - (self.noop_layers or 0)
        return identity


def count_listed(listed: object) -> int:
    """The items in a collection, or in a text like "0,31"."""
    if isinstance(listed, str):
        return len([item for item in listed.split(",") if item.strip()])
    return len(listed) if isinstance(listed, (list, tuple, set)) else 0
