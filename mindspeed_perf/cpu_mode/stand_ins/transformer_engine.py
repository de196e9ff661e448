"""Transformer Engine for Megatron up to 0.7, which uses its final norm even in an otherwise local model."""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path
from typing import Any, Iterator

import torch

from mindspeed_perf.cpu_mode.stand_ins.modules import provide_module
from mindspeed_perf.cpu_mode.stand_ins.operators import rms_norm
from mindspeed_perf.schema.errors import UserError

# Megatron reads the version while it is imported. This one has RMSNorm, and predates CPU offloading.
_VERSION = "1.0.0+cpu.stand.in"


def provide() -> None:
    provide_module("transformer_engine", __version__=_VERSION)
    provide_module(
        "transformer_engine.pytorch",
        LayerNorm=LayerNorm,
        RMSNorm=RMSNorm,
        Linear=_GpuOnlyLayer,
        LayerNormLinear=_GpuOnlyLayer,
        DotProductAttention=_GpuOnlyLayer,
        TransformerLayer=_GpuOnlyLayer,
    )
    sys.meta_path.append(_MetadataFinder())


class _Norm(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: object = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight_offset = 1.0 if zero_centered_gamma else 0.0
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=params_dtype) - self.weight_offset)
        # Megatron sums the gradients of parameters with this mark over the tensor-parallel ranks.
        self.weight.sequence_parallel = sequence_parallel


class LayerNorm(_Norm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight))
        self.bias.sequence_parallel = self.weight.sequence_parallel

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weight = self.weight + self.weight_offset
        return torch.nn.functional.layer_norm(hidden, weight.shape, weight, self.bias, self.eps)


class RMSNorm(_Norm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, self.weight + self.weight_offset, self.eps)[0]


class _GpuOnlyLayer(torch.nn.Module):  # type: ignore[misc]
    """Megatron subclasses these layers at import, whether or not the model uses them."""

    def __init__(self, *args: Any, **options: Any) -> None:
        raise UserError("Transformer Engine's layers do not run in CPU mode: pass --transformer-impl local")


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: transformer-engine\nVersion: {_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


class _MetadataFinder:
    """Answers `importlib.metadata`, which asks every finder that has `find_distributions`."""

    def find_spec(self, *request: Any, **options: Any) -> None:
        return None

    def find_distributions(self, context: metadata.DistributionFinder.Context) -> Iterator[_Distribution]:
        if context.name in ("transformer-engine", "transformer_engine"):
            yield _Distribution()
