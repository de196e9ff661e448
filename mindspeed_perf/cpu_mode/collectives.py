"""Gives gloo to whoever asks for NCCL or HCCL, and makes its sends as forgiving as theirs."""

from __future__ import annotations

import atexit
import functools
import inspect
import time
from types import ModuleType
from typing import Any, Callable, Iterable

import torch.distributed
import wrapt
from torch.distributed import distributed_c10d

_ACCELERATOR_OPTIONS = ("pg_options", "device_id", "device_ids")
# Far more than a schedule has in flight, so that the oldest has long been received.
_MAX_UNAWAITED_SENDS = 1024
_LETTING_GO_S = 0.2

_unawaited: dict[_Send, None] = {}  # An ordered set.


def redirect() -> None:
    for name in ("init_process_group", "new_group", "barrier"):
        _replace(name, _using_gloo)
    _replace("isend", _sending_a_copy)
    _replace("all_to_all_single", _listing_split_sizes)
    wrapt.register_post_import_hook(_skip_nccl_options, "megatron.core.parallel_state")
    # gloo's threads take Python's lock to let go of a finished collective's tensors, and abort the process
    # if Python is shutting down by then. Megatron ends right after one, and a sleep hands the lock over.
    atexit.register(time.sleep, _LETTING_GO_S)


def _replace(name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    # Both names, since P2POp compares its operation with the inner one by identity.
    replacement = wrap(getattr(distributed_c10d, name))
    setattr(distributed_c10d, name, replacement)
    setattr(torch.distributed, name, replacement)


def _using_gloo(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        arguments = signature.bind(*args, **options).arguments
        for name in _ACCELERATOR_OPTIONS:
            arguments.pop(name, None)
        if "backend" in signature.parameters and arguments.get("backend") != "fake":
            arguments["backend"] = "gloo"
        return function(**arguments)

    return call


def _skip_nccl_options(parallel_state: ModuleType) -> None:
    def get_nccl_options(pg_name: str, nccl_comm_cfgs: object) -> None:
        """gloo has no use for them, and a torch built for the CPU cannot make them."""

    vars(parallel_state)["get_nccl_options"] = get_nccl_options


def _listing_split_sizes(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron turns split sizes into an array as it copies them to the host, so here they stay tensors."""

    @functools.wraps(all_to_all)
    def exchange(
        output: Any,
        input: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        sizes = map(_as_integers, (output_split_sizes, input_split_sizes))
        return all_to_all(output, input, *sizes, *args, **options)

    return exchange


def _as_integers(sizes: Iterable[Any] | None) -> list[int] | None:
    return None if sizes is None else [int(size) for size in sizes]


def _sending_a_copy(isend: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron frees an activation, or drops the request, once a send is queued. gloo reads it later."""

    @functools.wraps(isend)
    def send(tensor: Any, *args: Any, **options: Any) -> _Send | None:
        work = isend(tensor.detach().clone(memory_format=torch.contiguous_format), *args, **options)
        if work is None:  # This rank is not in the group.
            return None
        request = _Send(work)
        _unawaited[request] = None
        if len(_unawaited) > _MAX_UNAWAITED_SENDS:
            next(iter(_unawaited)).wait()
        return request

    return send


class _Send:
    """A send request that can be waited for twice, which hangs gloo's own."""

    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self, *args: Any, **options: Any) -> bool:
        if self in _unawaited:
            self._work.wait(*args, **options)
            del _unawaited[self]
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
