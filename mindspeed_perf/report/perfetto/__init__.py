"""A window of steps as a Chrome JSON trace, which Perfetto opens."""

from __future__ import annotations

import gzip
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import load_timeline, rows_with_spans
from mindspeed_perf.report.files import replacing
from mindspeed_perf.report.perfetto.events import SEPARATOR, EventStream
from mindspeed_perf.schema.errors import UserError

_OPENING = b'{"displayTimeUnit":"ms","traceEvents":[\n'
_NO_SPANS = "no span detail is on disk for these steps; the oldest goes at MINDSPEED_PERF_DISK_MB"


@dataclass(frozen=True)
class Written:
    steps: list[int]
    ranks: int
    slices: int
    arrows: int
    #: What the trace lacks, in sentences.
    notes: list[str]


def write(
    path: str | os.PathLike[str],
    run: StepTable,
    window: tuple[float, float] = (-math.inf, math.inf),
    latest: int | None = None,
) -> Written:
    """Writes the steps in the window, warm-up and failed ones too, or only the `latest` few of them."""
    wanted = run.every_row(window)
    # Launch by launch, since after a restart a lower step can be the later one.
    launch_of = run.launch_of[wanted]
    rows = np.concatenate([rows_with_spans(run, wanted[launch_of == each]) for each in np.unique(launch_of)])
    detailed = run.steps[rows[(run.table["detail_count"][rows] > 0).any(axis=1)]].tolist()
    if latest is not None:
        wanted = rows = rows[-latest:]
    stream = EventStream(run)
    with replacing(path) as file, ExitStack() as closing:
        put = file.write
        if os.fspath(path).endswith(".gz"):
            put = closing.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=file)).write
        is_first = True
        for row in tracked(rows.tolist(), Work.WRITING_STEPS):
            timeline = load_timeline(run, row)
            if timeline is None:
                continue
            for events in stream.step_events(row, timeline):
                put(_OPENING + events[len(SEPARATOR) :] if is_first else events)
                is_first = False
        if not stream.steps:
            raise UserError(_NO_SPANS)
        put(b"\n]}\n")
    return _written(stream, len(wanted), detailed)


def _written(stream: EventStream, wanted_steps: int, detail_steps: list[int]) -> Written:
    gaps = {
        "Steps left out for lack of span detail": wanted_steps - len(stream.steps),
        "Steps in which some ranks have no span detail": stream.partial_steps,
        "Messages with no arrow, as they seem to arrive before they are sent": stream.early_messages,
    }
    notes = [f"{what}: {count}." for what, count in gaps.items() if count]
    if detail_steps and detail_steps[-1] not in stream.steps:
        step = detail_steps[-1]
        notes.append(
            f"Only detail steps show layers and collectives. For the latest, pass --steps {step}:{step}."
        )
    return Written(stream.steps, len(stream.ranks), stream.slice_count, stream.arrow_count, notes)
