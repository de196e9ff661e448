"""Fused operators of Llama-style models, in plain torch and with torch_npu's signatures."""

from __future__ import annotations

import torch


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
