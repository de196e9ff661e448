"""Runs one MoE layer on two ranks with each token dispatcher, and compares their outputs and gradients."""

from __future__ import annotations

import numpy
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

EXPERT_PARALLEL = {"expert_model_parallel_size": 2}
TENSOR_PARALLEL = {"tensor_model_parallel_size": 2}
SHARED = {"moe_shared_expert_intermediate_size": 16}
DROPPING = {"moe_expert_capacity_factor": 0.5}
# Name: the layout, options for both dispatchers, and options that only all-to-all has.
CASES = {
    "one expert a rank": (EXPERT_PARALLEL, {"num_moe_experts": 2, "moe_router_topk": 1}, {}),
    "two experts a rank": (EXPERT_PARALLEL, {}, {}),
    "bf16": (EXPERT_PARALLEL, {"bf16": True, "params_dtype": torch.bfloat16}, {}),
    "dropped tokens": (EXPERT_PARALLEL, DROPPING, {}),
    "padded to capacity": (EXPERT_PARALLEL, DROPPING, {"moe_pad_expert_input_to_capacity": True}),
    "shared expert": (EXPERT_PARALLEL, SHARED, {"moe_shared_expert_overlap": True}),
    "sliced experts": (TENSOR_PARALLEL, {"sequence_parallel": True}, {}),
    "sliced attention": (
        {**TENSOR_PARALLEL, **EXPERT_PARALLEL, "expert_tensor_parallel_size": 1},
        {"sequence_parallel": True},
        {},
    ),
}


def output_and_gradient(**options):
    torch.manual_seed(1)
    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=4,
        add_bias_linear=False,
        init_method_std=0.3,
        moe_router_pre_softmax=True,
        **{"num_moe_experts": 4, **options},
    )
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts).submodules.mlp
    layer = spec(config=config)
    layer.set_layer_number(1)
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    hidden = torch.randn(12, 2, 16, generator=generator).to(config.params_dtype).requires_grad_()
    output, _ = layer(hidden)
    output.square().sum().backward()
    assert output.any() and hidden.grad.any()
    return output, hidden.grad


def exchange_uneven_parts(as_sizes) -> None:
    rank = torch.distributed.get_rank()
    received = torch.empty(2 * (rank + 1))
    sent = torch.full((3,), float(rank))
    torch.distributed.all_to_all_single(received, sent, as_sizes([rank + 1] * 2), as_sizes([1, 2]))
    assert received.tolist() == [0] * (rank + 1) + [1] * (rank + 1)


def main() -> None:
    torch.distributed.init_process_group("nccl")
    for as_sizes in (list, torch.tensor, numpy.array, lambda sizes: list(torch.tensor(sizes))):
        exchange_uneven_parts(as_sizes)
    for name, (layout, options, all_to_all_options) in CASES.items():
        parallel_state.initialize_model_parallel(**layout)
        gathered = output_and_gradient(moe_token_dispatcher_type="allgather", **layout, **options)
        exchanged = output_and_gradient(
            moe_token_dispatcher_type="alltoall", **layout, **options, **all_to_all_options
        )
        tolerance = 0.1 if name == "bf16" else 1e-4
        torch.testing.assert_close(exchanged, gathered, atol=tolerance, rtol=tolerance)
        print(f"the dispatchers agree: {name}\n", end="")
        parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
