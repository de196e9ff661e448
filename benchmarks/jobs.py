"""Runs the demo's job for a benchmark, and reads its report."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, Mapping, Sequence

from mindspeed_perf.demo import command

TIMEOUT_S = 900


def train(
    folder: Path,
    flags: Sequence[str],
    processes: int = 2,
    env: Mapping[str, str] | None = None,
    script: Path = command.TRAIN_SCRIPT,
) -> dict[str, Any]:
    """Train in CPU mode, recording into `folder`; returns `report --json`."""
    environment = {**command.environment(), "MINDSPEED_PERF_DIR": str(folder), **(env or {})}
    words = command.torchrun(flags, processes, cpu=True, script=script)
    job = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S)
    if job.returncode:
        raise SystemExit(job.stdout[-2000:] + job.stderr[-4000:])
    words = [sys.executable, "-m", "mindspeed_perf", "report", "--json", str(folder)]
    return dict(json.loads(subprocess.run(words, capture_output=True, check=True).stdout))
