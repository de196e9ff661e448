"""Logging for a process that is one rank of many."""

from __future__ import annotations

import logging
import platform
import sys
from typing import Any

from mindspeed_perf.runtime import device, notices


class _RankFormatter(logging.Formatter):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        # Kept out of any format string, where a % would be read as a field.
        self._label = f" [{model_name}]" if model_name else ""

    def format(self, record: logging.LogRecord) -> str:
        origin = f"[PID {record.process}] [rank {notices.rank()}]{self._label}"
        return f"{self.formatTime(record)} {origin} {record.levelname} {super().format(record)}"


def setup_logging(level: int | str = logging.INFO, model_name: str = "") -> None:
    """Log to stdout. A second call replaces the first, and other handlers stay."""
    root = logging.getLogger()
    root.setLevel(level)
    for old in list(root.handlers):
        if isinstance(old.formatter, _RankFormatter):
            root.removeHandler(old)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_RankFormatter(model_name))
    root.addHandler(handler)


def log_system_info() -> dict[str, Any]:
    """Log and return `os`, `python`, `torch`, `cuda`, `cann` and `devices`."""
    import torch

    backend = device.current()
    devices = [
        {
            "index": index,
            "name": backend.name(index),
            "total_gib": (backend.total_bytes(index) or 0) / device.GIB,
        }
        for index in range(backend.count())
    ]
    versions = {
        "os": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": None,
        "cann": None,
        **backend.toolkit(),
    }
    log = logging.getLogger("mindspeed_perf")
    for name, version in versions.items():
        if version is not None:
            log.info("%s: %s", name, version)
    for entry in devices:
        log.info("%s:%d: %s, %.1f GiB", backend.kind, entry["index"], entry["name"], entry["total_gib"])
    if not devices:
        log.info("no accelerator")
    return {**versions, "devices": devices}
