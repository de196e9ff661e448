"""Opens whatever a command was given: run directories, or one file in the public trace format."""

from __future__ import annotations

import os
from typing import Sequence

from mindspeed_perf.analysis.sources.run import load_run
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_reader import read_trace
from mindspeed_perf.analysis.sources.trace_run import as_run
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, SPANS_SUFFIX, STEPS_SUFFIX

_PARTS_OF_A_RUN = (STEPS_SUFFIX, SPANS_SUFFIX, HEARTBEAT_SUFFIX, "_metrics.csv")


def open_run(paths: Sequence[str | os.PathLike[str]]) -> StepTable:
    files = [os.fspath(path) for path in paths if os.path.exists(path) and not os.path.isdir(path)]
    if not files:
        return load_run(paths)
    path = files[0]
    if path.endswith(_PARTS_OF_A_RUN):
        raise UserError(f"{path} is not a run directory: it is a file of one; name the directory")
    if len(paths) > 1:
        raise UserError(f"{path} is a file, and a trace file is read alone; name it, or only run directories")
    return as_run(read_trace(path), path)
