"""The demo's job for the simulated cluster. It can have experts or MTP, and sum losses over replicas."""

import functools

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec

from mindspeed_perf.demo import train


def model_provider(*args, **options):
    train.get_gpt_layer_local_spec = functools.partial(
        get_gpt_layer_local_spec, num_experts=train.get_args().num_experts
    )
    if train.get_args().mtp_num_layers:
        train.GPTModel = with_mtp
    return train.model_provider(*args, **options)


def with_mtp(config, transformer_layer_spec, **options):
    spec = get_gpt_mtp_block_spec(config, transformer_layer_spec, use_transformer_engine=False)
    return GPTModel(config, transformer_layer_spec, mtp_block_spec=spec, **options)


def forward_step(data_iterator, model):
    output, loss_func = train.forward_step(data_iterator, model)

    def summing_loss_func(token_losses):
        loss, tokens, logged = loss_func(token_losses)
        torch.distributed.all_reduce(loss.detach().clone(), group=parallel_state.get_data_parallel_group())
        return loss, tokens, logged

    return output, summing_loss_func if train.get_args().sum_loss_over_replicas else loss_func


def add_arguments(parser):
    train.add_arguments(parser).add_argument("--sum-loss-over-replicas", action="store_true")
    return parser


if __name__ == "__main__":
    train.main(forward_step, model_provider, add_arguments=add_arguments)
