"""A model's FLOPs, counted as Megatron counts them from 0.12 on, and the peak FLOPs of devices."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Mapping, NamedTuple

from mindspeed_perf.schema.model_shape import ModelShape

# Dense bf16 TFLOPS. The first pattern that matches whole words of the name counts.
_PEAK_TFLOPS = {
    "A100|A800": 312.0,
    "(H100|H200) NVL": 835.0,
    "(H100|H800) PCIe": 756.0,
    "H100|H200|H800": 989.0,
    "H20": 148.0,
    "L20": 119.5,
    "B200": 2250.0,
    "GB200": 2500.0,
    # The cube units' peak: cores times clock times 8,192. The often quoted fp16 figures are higher.
    "Ascend910B1": 364.0,
    "Ascend910B2|Ascend910_9382": 354.0,
    "Ascend910B3": 295.0,
    "Ascend910B4": 246.0,
}
#: Layers that the count below does not cover.
_OTHER_LAYERS = (
    *("is_hybrid_model", "hybrid_override_pattern", "hybrid_layer_pattern"),
    *("experimental_attention_variant", "linear_attention_freq", "encoder_decoder", "decoder_num_layers"),
)
# With these the device does less than the formula says.
_OVERSTATING = (
    *("lora_target_modules", "window_size", "sliding_window", "reset_attention_mask"),
    *("variable_seq_lengths", "no_pad_to_seq_lengths", "sft"),
)
_LOW_PRECISION = ("fp8", "fp4")
# A multiply-add is two operations, and a backward is twice a forward.
_FLOPS_PER_WEIGHT = 6


class UnknownSize(Exception):
    """The run did not record a size that the count needs."""


def peak_tflops(device_name: str) -> float | None:
    matching = (peak for words, peak in _PEAK_TFLOPS.items() if re.search(rf"\b({words})\b", device_name))
    return next(matching, None)


def overstating_arguments(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name in _OVERSTATING if arguments.get(name)]


def uses_low_precision(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) for name in _LOW_PRECISION)


def _has_other_layers(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) for name in _OTHER_LAYERS)


def flops_per_sample(model: ModelShape, arguments: Mapping[str, Any]) -> float | None:
    """Forward and backward, with causal attention and without recomputation. None if it cannot be counted."""
    if _has_other_layers(arguments):
        return None
    try:
        return _FLOPS_PER_WEIGHT * _size(model.seq_length) * _weights_per_token(model, arguments)
    except UnknownSize:
        return None


class LayerSize(NamedTuple):
    """Of a whole layer, before TP and EP divide it. Norms, biases and routers are left out."""

    #: For one token's forward, and the part of that in attention's scores and values.
    multiply_adds: float
    core_attention: float
    #: Those that every replica holds, and those of the routed experts.
    parameters: float
    expert_parameters: float


def layer_sizes(model: ModelShape, arguments: Mapping[str, Any]) -> list[LayerSize] | None:
    """For each layer that is not empty. None if they cannot be counted."""
    if _has_other_layers(arguments):
        return None
    count_attention = _latent_attention if model.multi_latent_attention else _attention
    try:
        attention, is_moe = count_attention(model, arguments), _moe_layers(model, arguments)
        # Only the core grows with the sequence.
        core = count_attention(replace(model, seq_length=2 * _size(model.seq_length)), arguments) - attention
        sizes = {}
        if not all(is_moe):
            total = attention + _mlp_matrices(model) * _size(model.hidden_size) * _size(model.ffn_hidden_size)
            sizes[False] = LayerSize(total, core, total - core, 0)
        if any(is_moe):
            total, routed = attention + _moe(model, arguments), _size(model.moe_router_topk)
            expert = _moe(replace(model, moe_router_topk=routed + 1), arguments) - _moe(model, arguments)
            sizes[True] = LayerSize(
                total, core, total - core - routed * expert, _size(model.num_experts) * expert
            )
    except UnknownSize:
        return None
    return [sizes[each] for each in is_moe]


def has_unlike_layers(model: ModelShape, arguments: Mapping[str, Any]) -> bool:
    """Such as dense ones before those with experts."""
    try:
        return _has_other_layers(arguments) or len(set(_moe_layers(model, arguments))) > 1
    except UnknownSize:
        return False


def _weights_per_token(model: ModelShape, arguments: Mapping[str, Any]) -> float:
    """How many multiply-adds one token's forward takes."""
    hidden, mtp_layers = _size(model.hidden_size), model.mtp_num_layers or 0
    is_moe = _moe_layers(model, arguments)
    is_moe += is_moe[-1:] * mtp_layers  # MTP repeats the last layer.
    attention = (
        _latent_attention(model, arguments) if model.multi_latent_attention else _attention(model, arguments)
    )
    total = len(is_moe) * attention
    if not all(is_moe):
        total += is_moe.count(False) * _mlp_matrices(model) * hidden * _size(model.ffn_hidden_size)
    if any(is_moe):
        total += is_moe.count(True) * _moe(model, arguments)
    output_layers = (1 + mtp_layers) * hidden * _size(model.padded_vocab_size)
    return total + output_layers + mtp_layers * 2 * hidden**2


def _moe_layers(model: ModelShape, arguments: Mapping[str, Any]) -> list[bool]:
    """For each layer that is not empty."""
    layers = _size(_size(model.num_layers) - (model.noop_layers or 0), most=100_000)
    if not model.num_experts:
        return [False] * layers
    frequency = arguments.get("moe_layer_freq") or 1
    if isinstance(frequency, list):
        return [bool(flag) for flag in frequency[:layers]]
    every, dense_first = _size(frequency), _size(arguments.get("first_k_dense_replace") or 0, least=0)
    return [layer >= dense_first and layer % every == 0 for layer in range(layers)]


def _attention(model: ModelShape, arguments: Mapping[str, Any]) -> float:
    channels = _size(model.kv_channels)
    query, key = channels * _size(model.num_attention_heads), channels * _size(model.num_query_groups)
    gate = query if arguments.get("attention_output_gate") else 0
    projections = _size(model.hidden_size) * (2 * query + 2 * key + gate)
    # Scores and values each take half of the square.
    return projections + query * _size(model.seq_length)


def _latent_attention(model: ModelShape, arguments: Mapping[str, Any]) -> float:
    hidden, heads = _size(model.hidden_size), _size(model.num_attention_heads)
    plain, rotary, value, kv_rank = (
        _size(arguments.get(name))
        for name in ("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "kv_lora_rank")
    )
    query = heads * (plain + rotary)
    query_rank = arguments.get("q_lora_rank")
    to_query = _size(query_rank) * (hidden + query) if query_rank else hidden * query
    to_keys_and_values = hidden * (kv_rank + rotary) + kv_rank * heads * (plain + value)
    scores_and_values = _size(model.seq_length) * (query + heads * value) / 2
    return to_query + to_keys_and_values + scores_and_values + heads * value * hidden


def _moe(model: ModelShape, arguments: Mapping[str, Any]) -> float:
    hidden, matrices = _size(model.hidden_size), _mlp_matrices(model)
    routed = (
        matrices * _size(model.moe_router_topk) * _size(model.moe_ffn_hidden_size or model.ffn_hidden_size)
    )
    shared = matrices * hidden * (model.moe_shared_expert_intermediate_size or 0)
    if arguments.get("moe_latent_size"):  # The routed experts work in a narrower space.
        return shared + _size(arguments["moe_latent_size"]) * (routed + 2 * hidden)
    return shared + hidden * routed


def _mlp_matrices(model: ModelShape) -> int:
    return 3 if model.gated_linear_unit else 2


def _size(value: Any, least: int = 1, most: int = 2**40) -> int:
    if type(value) is not int or not least <= value <= most:
        raise UnknownSize
    return value
