"""A training loop of its own on `megatron.core`, written for GPUs: two pipeline stages and NCCL."""

from __future__ import annotations

import os

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

LENGTH = 16


def forward_step(data_iterator, model):
    tokens = torch.arange(LENGTH, device="cuda")[None]
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    output = model(tokens, tokens, future, labels=tokens + 1)
    return output, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
    )
    last = parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, get_gpt_layer_local_spec(), 32, LENGTH, pre_process=not last, post_process=last)
    optimizer = torch.optim.Adam(model.cuda().parameters(), lr=1e-2)
    reports = []
    for _ in range(5):
        optimizer.zero_grad()
        reports += get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        optimizer.step()
    if last and reports[-1]["loss"] < reports[0]["loss"]:
        print(f"the loss fell on {torch.distributed.get_backend()}")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
