"""A window of steps as Parquet, in the public trace format."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator

import numpy as np

from mindspeed_perf.analysis.job_facts import schedule_of
from mindspeed_perf.analysis.numbers import largest
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.export_facts import job_facts
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_parquet import load_pyarrow
from mindspeed_perf.analysis.sources.trace_rows import StepRows
from mindspeed_perf.analysis.sources.trace_table import JOB_KEY, TraceTable
from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.report.files import replacing
from mindspeed_perf.schema.errors import UserError

_ROWS_IN_A_GROUP = 2**17
_COUNTS = ("dp_rank", "stage", "rank", "seq_id", "mc", "mb_id", "gmc")


@dataclass
class Exported:
    steps: list[int] = field(default_factory=list)
    ranks: int = 0
    rows: int = 0
    #: What the file lacks, in sentences.
    notes: list[str] = field(default_factory=list)


def write(
    path: str | os.PathLike[str], run: StepTable, window: tuple[float, float] = (-math.inf, math.inf)
) -> Exported:
    arrow = load_pyarrow()
    wanted = run.every_row(window)
    exported = Exported()
    if run.trace is None:
        converter = StepRows(run)
        job = job_facts(run, converter.columns)
        tables = _steps(run, converter, wanted, exported)
        parts: Iterable[Any] = (_as_arrow(arrow, table) for table in tables)
    else:
        chosen = np.isin(run.trace.step, run.steps[wanted])
        exported.steps, exported.ranks = run.steps[wanted].tolist(), len(np.unique(run.trace.rank[chosen]))
        job = run.trace.job
        parts = [_as_arrow(arrow, run.trace, chosen)]
    groups = _grouped(arrow, parts)
    group = next(groups)
    schema = group.schema.with_metadata({JOB_KEY: json.dumps(job)})
    with replacing(path) as file, arrow.parquet.ParquetWriter(file, schema) as writer:
        while group is not None:
            writer.write_table(group, row_group_size=2 * _ROWS_IN_A_GROUP)
            exported.rows += len(group)
            group = next(groups, None)
    return exported


def _steps(run: StepTable, converter: StepRows, wanted: Array, exported: Exported) -> Iterator[TraceTable]:
    if schedule_of(run) is None:
        raise UserError(
            f"the Parquet format needs each span's chunk and microbatch, which are unknown for the schedule "
            f"{run.schedule!r}; write a Perfetto trace instead"
        )
    exported.ranks = len(converter.columns)
    rows = wanted[~(run.table["failed"][wanted] > 0).any(axis=1)]
    rows = rows[np.isfinite(run.table["span_count"][rows][:, converter.columns]).all(axis=1)]

    def converted(row: int) -> TraceTable | None:
        timeline = load_timeline(run, row)
        return None if timeline is None else converter.table(timeline)

    # The format wants the same rows in every step. The model is the latest with the usual microbatch count.
    _, kind, steps_alike = np.unique(
        np.nan_to_num(largest(run.table["microbatches"][rows], axis=1)),
        return_inverse=True,
        return_counts=True,
    )
    candidates = rows[np.argsort(steps_alike[kind], kind="stable")][::-1]
    model = next(filter(None, map(converted, candidates.tolist())), None)
    if model is None:
        raise UserError(
            "none of these steps has span detail, with each microbatch's number and chunk, from every stage "
            "and replica; the oldest detail goes at MINDSPEED_PERF_DISK_MB, so try later steps"
        )
    unlike = 0
    for table in filter(None, map(converted, tracked(rows.tolist(), Work.WRITING_STEPS))):
        if all(np.array_equal(getattr(table, name), getattr(model, name)) for name in ("rank", "optype")):
            exported.steps.append(int(table.step[0]))
            yield table
        else:
            unlike += 1
    gaps = {
        "Steps left out because they failed or lack span detail": len(wanted) - len(exported.steps) - unlike,
        "Steps left out because they have other operations than the rest, as in a batch ramp-up": unlike,
    }
    exported.notes += [f"{what}: {count}." for what, count in gaps.items() if count]
    if run.warm_up[np.isin(run.steps, exported.steps)].any():
        exported.notes.append("Warm-up steps are included, and other programs will count them; see --steps.")


def _as_arrow(arrow: Any, table: TraceTable, chosen: Array | None = None) -> Any:
    own = slice(None) if chosen is None else chosen
    used, optype = np.unique(table.optype[own], return_inverse=True)
    return arrow.table(
        {
            **{name: getattr(table, name)[own].astype(np.int32) for name in _COUNTS},
            "step": table.step[own].astype(np.int64),
            "optype": arrow.DictionaryArray.from_arrays(
                optype.astype(np.int32), [table.optypes[code] for code in used]
            ),
            "start_ts": table.start_ms[own] / 1e3,
            "duration": table.duration_ms[own] / 1e3,
            **{title: values[own] for title, values in table.extra.items()},
        }
    )


def _grouped(arrow: Any, parts: Iterable[Any]) -> Iterator[Any]:
    """Row groups that are large enough to compress well, while memory holds only one."""
    waiting, rows = [], 0
    for part in parts:
        waiting.append(part)
        rows += len(part)
        if rows >= _ROWS_IN_A_GROUP:
            yield arrow.concat_tables(waiting)
            waiting, rows = [], 0
    if waiting:
        yield arrow.concat_tables(waiting)
