"""The demo's planted job, which can also sum each microbatch's loss over the replicas, as many scripts do."""

import torch

from mindspeed_perf.demo import plants, train


def forward_step(data_iterator, model):
    from megatron.core import parallel_state

    output, loss_func = plants.forward_step(data_iterator, model)

    def summing_loss_func(token_losses):
        loss, tokens, logged = loss_func(token_losses)
        torch.distributed.all_reduce(loss.detach().clone(), group=parallel_state.get_data_parallel_group())
        return loss, tokens, logged

    return output, summing_loss_func if train.get_args().sum_loss_over_replicas else loss_func


def add_arguments(parser):
    plants.add_arguments(parser).add_argument("--sum-loss-over-replicas", action="store_true")
    return parser


if __name__ == "__main__":
    train.main(forward_step, plants.model_provider, plants.datasets_provider, add_arguments)
