"""A pytest plugin. gloo in torch 2.1 lacks the flat gather of Megatron's timers, and can hang at its end."""

import time

import torch.distributed


def _all_gather_base(output, tensor):
    torch.distributed.all_gather(list(output.chunk(torch.distributed.get_world_size())), tensor.clone())


def pytest_configure():
    destroy = torch.distributed.destroy_process_group

    def destroy_when_idle():
        time.sleep(0.5)  # It joins gloo's threads while holding Python's lock, which they may still need.
        destroy()

    torch.distributed.destroy_process_group = destroy_when_idle
    torch.distributed._all_gather_base = _all_gather_base
