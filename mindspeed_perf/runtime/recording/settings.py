"""Whether and where a run is recorded, and how much of it is kept."""

from __future__ import annotations

import os

from mindspeed_perf.runtime.settings import Setting, number, switch

RECORD = switch("MINDSPEED_PERF_RECORD", True)
DIR = Setting("MINDSPEED_PERF_DIR", None, "a folder", os.path.expanduser)
DISK_MB = number("MINDSPEED_PERF_DISK_MB", 256, float, 0, 1e6, "MiB")
