"""The fused operators that a dense model needs, in plain torch and with torch_npu's signatures."""

from __future__ import annotations

import torch

from mindspeed_perf.schema.errors import UserError


def rms_norm(
    hidden: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the normalised tensor and the reciprocal root mean square, which is in float32."""
    wide = hidden.float()
    reciprocal = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (wide * reciprocal).to(hidden.dtype) * gamma, reciprocal


def swiglu(hidden: torch.Tensor, dim: int = -1) -> torch.Tensor:
    gate, value = hidden.chunk(2, dim)
    return torch.nn.functional.silu(gate) * value


def apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: torch.Tensor,
    max_grad_norm: torch.Tensor | None,
    amsgrad: bool,
    maximize: bool,
    *,
    out: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Take one AdamW step in place. The two powers are those of the previous step."""
    if amsgrad:
        raise UserError("AMSGrad does not run in CPU mode")
    parameter, mean, mean_square = out
    mean.lerp_(-grad if maximize else grad, 1 - beta1)
    mean_square.lerp_(grad.square(), 1 - beta2)
    spread = (mean_square / (1 - beta2_power * beta2)).sqrt() + epsilon
    parameter.mul_(1 - lr * weight_decay).addcdiv_(mean, spread, value=-lr / (1 - beta1_power * beta1))
    return out
