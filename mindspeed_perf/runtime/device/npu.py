"""Ascend NPUs."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from mindspeed_perf.runtime.device.base import Accelerator

# Atlas inference products have 1,023 events in all, and the runtime blocks when they run out.
_INFERENCE_PRODUCT = "310"
_INFERENCE_EVENT_LIMIT = 512


class Npu(Accelerator):
    kind = "npu"
    reading_drains = True
    _event_base_name = "_NPUEventBase"

    def event_limit(self) -> int | None:
        return _INFERENCE_EVENT_LIMIT if _INFERENCE_PRODUCT in self.name() else None

    def driver_free_bytes(self) -> int | None:
        # torch_npu 2.1.0 cannot ask the driver.
        return super().driver_free_bytes() if hasattr(self.api, "mem_get_info") else None

    def ranges(self) -> Any:
        # 2.1.0.post6 has an mstx that can only mark an instant.
        mstx = getattr(self.api, "mstx", None)
        return mstx if hasattr(mstx, "range_start") else None

    def toolkit(self) -> dict[str, str | None]:
        home = Path(os.environ.get("ASCEND_HOME_PATH") or "/usr/local/Ascend/ascend-toolkit/latest")
        for info in sorted(home.glob("*-linux/ascend_*_install.info")):
            version = re.search(r"^version=(\S+)", info.read_text(errors="replace"), re.MULTILINE)
            if version:
                return {"cann": version[1]}
        return {"cann": None}


def find() -> Npu | None:
    if not hasattr(torch, "npu"):
        _load_plugin()
    api = getattr(torch, "npu", None)
    extension = getattr(sys.modules.get("torch_npu"), "_C", None)
    return Npu(api, extension) if api is not None and api.is_available() else None


def _load_plugin() -> None:
    """Before 2.5.1, torch does not load torch_npu by itself."""
    # A failed import leaves submodules half loaded, and must not be tried again.
    tried = any(name.split(".")[0] == "torch_npu" for name in list(sys.modules))
    if tried or importlib.util.find_spec("torch_npu") is None or torch.cuda.is_available():
        return
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError):
        return  # No CANN here; `doctor` explains.
