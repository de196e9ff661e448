"""The public trace format of ByteDance's straggler analysis: a table with a row for each operation."""

from __future__ import annotations

from dataclasses import dataclass, field

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Json

JOB_KEY = b"mindspeed_perf"


@dataclass
class TraceTable:
    """Each array has an entry for each operation, in no particular order."""

    #: `optype` counts in this list.
    optypes: list[str]
    optype: Array
    rank: Array
    dp_rank: Array
    stage: Array
    step: Array
    seq_id: Array
    mb_id: Array
    mc: Array
    gmc: Array
    #: Milliseconds, where the file has seconds.
    start_ms: Array
    duration_ms: Array
    #: The file's other columns that hold only numbers, by title: floats, with NaN for an empty cell.
    #: Our own export says in them what the format cannot. A trace from elsewhere may have none.
    extra: dict[str, Array] = field(default_factory=dict)
    #: What our own Parquet export says about its job, under JOB_KEY in the metadata. Not yet checked.
    job: Json = field(default_factory=dict)
