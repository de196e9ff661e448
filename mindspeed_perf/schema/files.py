"""The files of a run directory, and their names. docs/run-format.md describes them."""

from __future__ import annotations

import hashlib
import re

FORMAT_VERSION = 2
STEPS_SUFFIX = ".steps.jsonl"
SPANS_SUFFIX = ".spans"
DETAILS_SUFFIX = ".details"
HEARTBEAT_SUFFIX = ".heartbeat.json"
METRICS_SUFFIX = "_metrics.csv"
METRICS_COLUMNS = (
    "step",
    "read_latency_ms",
    "prep_latency_ms",
    "exec_latency_ms",
    "total_step_latency_ms",
    "loss",
)
_LONGEST_NAME_BYTES = 100


def segment_name(launch: str, segment: int, suffix: str = SPANS_SUFFIX) -> str:
    return f"{launch}.{segment:06d}{suffix}"


def metrics_file_name(model_name: str, pid: int | str) -> str:
    return f"M_{safe_name(model_name)}_P_{safe_name(pid)}{METRICS_SUFFIX}"


def safe_name(name: object) -> str:
    """One component of a path, on any file system."""
    safe = re.sub(r'[/\\:*?"<>|\x00-\x1f\ud800-\udfff]', "_", str(name)).encode()
    if len(safe) > _LONGEST_NAME_BYTES:
        safe = safe[: _LONGEST_NAME_BYTES - 9] + b"-" + hashlib.sha256(safe).hexdigest()[:8].encode()
    return safe.decode(errors="ignore")
