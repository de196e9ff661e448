"""The parts of apex and amp_C that Megatron up to 0.7 and old MindSpeed need, in plain torch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from mindspeed_perf.cpu_mode.stand_ins.modules import provide_module


def provide() -> None:
    provide_module("amp_C", multi_tensor_l2norm=multi_tensor_l2norm, multi_tensor_scale=multi_tensor_scale)
    # Megatron's legacy models import it, and call it only through apex.
    provide_module("fused_layer_norm_cuda")
    provide_module("apex")
    # FusedAdam decouples weight decay by default, which makes it AdamW.
    provide_module("apex.optimizers", FusedAdam=torch.optim.AdamW, FusedSGD=torch.optim.SGD)
    provide_module("apex.multi_tensor_apply", multi_tensor_applier=multi_tensor_applier)
    provide_module("apex.normalization")
    provide_module(
        "apex.normalization.fused_layer_norm",
        FusedLayerNormAffineFunction=FusedLayerNormAffineFunction,
        fused_layer_norm_affine=fused_layer_norm_affine,
    )


def multi_tensor_applier(operation: Callable[..., Any], *arguments: Any) -> Any:
    chunk_size = None  # Only a kernel has a use for one.
    return operation(chunk_size, *arguments)


def multi_tensor_l2norm(
    chunk_size: int | None,
    overflow_flag: torch.Tensor,
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    per_tensor: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    norms = torch.tensor([tensor.detach().float().norm() for tensor in tensor_lists[0]], dtype=torch.float32)
    total = norms.norm().reshape(1)
    _flag_overflow(overflow_flag, total)
    return total, norms if per_tensor else norms[:0]


def multi_tensor_scale(
    chunk_size: int | None,
    overflow_flag: torch.Tensor,
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    scale: float,
) -> None:
    for source, destination in zip(*tensor_lists):
        _flag_overflow(overflow_flag, source)
        destination.detach().copy_(source.detach().float() * scale)


def _flag_overflow(flag: torch.Tensor, values: torch.Tensor) -> None:
    if not values.isfinite().all():
        flag.fill_(1)


def fused_layer_norm_affine(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, shape: Sequence[int], eps: float = 1e-6
) -> torch.Tensor:
    return torch.nn.functional.layer_norm(hidden, shape, weight, bias, eps)


class FusedLayerNormAffineFunction:
    """Megatron inspects `forward` and calls `apply`. Autograd supplies the backward pass."""

    forward = apply = staticmethod(fused_layer_norm_affine)
