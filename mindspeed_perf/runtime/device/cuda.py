"""NVIDIA GPUs."""

from __future__ import annotations

from typing import Any

import torch

from mindspeed_perf.runtime.device.base import Accelerator
from mindspeed_perf.runtime.device.errors import device_call


class Cuda(Accelerator):
    kind = "cuda"
    _event_base_name = "_CudaEventBase"

    @device_call
    def release_shared(self) -> None:
        if self.is_initialized():
            self.api.ipc_collect()

    def uuid(self) -> str | None:
        uuid = super().uuid()
        return uuid if uuid is None or uuid.startswith(("GPU-", "MIG-")) else "GPU-" + uuid

    def ranges(self) -> Any:
        return self.api.nvtx

    def toolkit(self) -> dict[str, str | None]:
        return {"cuda": torch.version.cuda}


def find() -> Cuda | None:
    return Cuda(torch.cuda, getattr(torch, "_C", None)) if torch.cuda.is_available() else None
