"""Writes a simulated job's files as the recorder would."""

import json
from pathlib import Path

import numpy as np

from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX, segment_name
from mindspeed_perf.schema.spans import KIND_KEYS, SPAN_FIELDS, SpanKind
from tests.support.synthetic.detail_files import DetailFiles
from tests.support.synthetic.header import header
from tests.support.synthetic.layers import groups_of
from tests.support.synthetic.memory import memory_figures
from tests.support.synthetic.simulation import MICRO_BATCH_SIZE, SEQ_LENGTH

RECORD = np.dtype([(name, "<" + code) for name, code in SPAN_FIELDS])
_HOST_ONLY = (SpanKind.BATCH, SpanKind.GC, SpanKind.CLEANING)
_NOT_SUMMED_ON_DEVICE = (*_HOST_ONLY, SpanKind.OTHER, SpanKind.USER)
_OVERHEAD_MS_PER_SPAN = 0.005


def write_files(folder, job, outcome):
    for stage in outcome.stages:
        names = ["(other)", *dict.fromkeys(span.name for span in stage.spans)]
        records, present = _records(job, stage, names)
        details = [DetailFiles(job, stage, stretch, names, records) for stretch in stage.stretches]
        for dp_rank, tp_rank in np.ndindex(job.dp, job.tp):
            rank = job.rank_at(stage.index, dp_rank, tp_rank)
            home = Path(folder, f"rank-{rank:05d}")
            home.mkdir(parents=True, exist_ok=True)
            own = np.s_[:, :, dp_rank, tp_rank]
            spans, kept = records[own].T, present[own].T
            elapsed_s = (outcome.origins_ms + stage.begin_ms[:, dp_rank, tp_rank]) / 1e3
            starts_s = job.start_s + elapsed_s + job.clock_error_s(rank, elapsed_s)
            places = _write_segments(home, job, spans, kept)
            steps = list(_step_lines(job, stage, rank, spans, kept, starts_s, places))
            _add_timers(job, steps, spans, kept, names)
            for files in details:
                files.write(home, rank, kept, steps)
            lines = [header(job, rank), {"type": "names", "first": 0, "names": names}]
            if any("details" in line for line in steps):
                groups = [group._asdict() for group in groups_of(job, rank)]
                lines.append({"type": "groups", "first": 0, "groups": groups})
            lines += _with_checkpoints(steps, spans, kept)
            text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
            (home / (job.launch + STEPS_SUFFIX)).write_text(text)
            beat = _heartbeat(
                job, starts_s[-1] + (stage.step_ms + stage.phases_ms)[-1, dp_rank, tp_rank] / 1e3
            )
            (home / (job.launch + HEARTBEAT_SUFFIX)).write_text(json.dumps(beat))


def _records(job, stage, names):
    """Spans by steps by DP ranks by TP ranks, and which of them occurred."""
    records = np.zeros((len(stage.spans), *stage.costs.shape), RECORD)
    present = np.empty(records.shape, bool)
    records["step"] = job.first_step + np.arange(job.steps).reshape(-1, 1, 1)
    for index, span in enumerate(stage.spans):
        row = records[index]
        row["name"] = names.index(span.name)
        for key in ("kind", "chunk", "flags", "microbatch", "detail"):
            row[key] = getattr(span, key)
        row["host_start_ms"], row["host_ms"] = span.start_ms, span.length_ms
        on_device = (np.nan, np.nan) if span.kind in _HOST_ONLY else (span.start_ms, span.length_ms)
        row["device_start_ms"], row["device_ms"] = on_device
        present[index] = span.present
    return records, present


def _write_segments(home, job, spans, kept):
    counts = kept.sum(axis=1).tolist()
    oldest = 0 if job.steps_with_spans is None else max(0, job.steps - job.steps_with_spans)
    edges = sorted({*range(0, job.steps, job.segment_steps), oldest, job.steps})
    places = []
    for segment, (first, end) in enumerate(zip(edges, edges[1:]), start=1):
        if first >= oldest:
            # As plain bytes, numpy copies whole records rather than field by field.
            whole = spans[first:end].view(f"V{RECORD.itemsize}")
            whole[kept[first:end]].tofile(home / segment_name(job.launch, segment))
        offset = 0
        for count in counts[first:end]:
            places.append([segment, offset, count])
            offset += count
    return places


def _step_lines(job, stage, rank, spans, kept, starts_s, places):
    _, dp_rank, tp_rank = job.place_of(rank)
    step_ms, train_ms = stage.step_ms[:, dp_rank, tp_rank].copy(), stage.train_ms[:, dp_rank, tp_rank]
    if job.state == "finished":  # No next step marks the end of the last one.
        step_ms[-1] = train_ms[-1] + job.gap_ms
    kinds = spans["kind"][0]
    lengths_ms = np.where(kept, spans["host_ms"], 0).astype(float)
    host = {kind: lengths_ms[:, kinds == kind].sum(axis=1) for kind in set(kinds.tolist()) - {SpanKind.OTHER}}
    occurred = {kind: kept[:, kinds == kind].any(axis=1).tolist() for kind in host}
    device = {kind: ms for kind, ms in host.items() if kind not in _NOT_SUMMED_ON_DEVICE}
    device[SpanKind.FORWARD] = host[SpanKind.FORWARD] - host.get(SpanKind.DATA, 0)
    sums = {
        key: {kind: ms.round(3).tolist() for kind, ms in by_kind.items()}
        for key, by_kind in (("device_ms", device), ("host_ms", host))
    }
    computes = kept & np.isin(kinds, (SpanKind.FORWARD, SpanKind.BACKWARD))
    begins_ms = spans["host_start_ms"].astype(float)
    last_end_ms = np.where(computes, begins_ms + lengths_ms, -np.inf).max(axis=1)
    pipeline_ms = (last_end_ms - np.where(computes, begins_ms, np.inf).min(axis=1)).round(3).tolist()
    retries = kept[:, kinds == SpanKind.CLEANING].sum(axis=1).cumsum()
    reads = kept[0, kinds == SpanKind.DATA].any()
    memory = memory_figures(job, stage, rank, retries)
    microbatches = job.microbatches_by_step.tolist()
    for row, (start_s, ms) in enumerate(zip(starts_s.round(6).tolist(), step_ms.round(3).tolist())):
        step = job.first_step + row
        yield {
            "type": "step",
            "step": step,
            "start_s": start_s,
            "step_ms": ms,
            "pipeline_ms": pipeline_ms[row],
            "loss": 2 + 9 / (1 + step / 10) if stage.index == job.stages - 1 else None,
            "microbatches": microbatches[row],
            "tokens": microbatches[row] * MICRO_BATCH_SIZE * SEQ_LENGTH if reads else None,
            "batch_size": microbatches[row] * MICRO_BATCH_SIZE * job.dp,
            "train_ms": round(float(train_ms[row]), 3),
            **memory[row],
            **({"last": True} if row == job.steps - 1 and job.state == "finished" else {}),
            **{
                key: {KIND_KEYS[kind]: each[row] for kind, each in by_kind.items() if occurred[kind][row]}
                for key, by_kind in sums.items()
            },
            "overhead_ms": round(places[row][2] * _OVERHEAD_MS_PER_SPAN, 4),
            "dropped_steps": 0,
            "spans": places[row],
        }


def _add_timers(job, steps, spans, kept, names):
    for row, place in np.argwhere(kept & (spans["kind"] == SpanKind.USER) & (job.format > 1)).tolist():
        timers = steps[row].setdefault("timers", {})
        timer = timers.setdefault(names[spans["name"][row, place]], {"count": 0, "host_ms": 0})
        ms = round(timer["host_ms"] + float(spans["host_ms"][row, place]), 3)
        timer.update(count=timer["count"] + 1, host_ms=ms, device_ms=ms)


def _with_checkpoints(steps, spans, kept):
    """A checkpoint's line is written as soon as it ends, and so comes before the line of its step."""
    saves = dict(np.argwhere(kept & (spans["kind"] == SpanKind.CHECKPOINT)).tolist())
    for row, line in enumerate(steps):
        if row in saves:
            save = spans[row, saves[row]]
            yield {
                "type": "checkpoint",
                "time_s": round(line["start_s"] + float(save["host_start_ms"] + save["host_ms"]) / 1e3, 3),
                "step": line["step"],
                "elapsed_ms": round(float(save["host_ms"]), 3),
            }
        yield line


def _heartbeat(job, time_s):
    return {
        "time_s": round(time_s, 3),
        "state": job.state,
        "step": job.last_step,
        "open_spans": [],
        "in_flight": [],
        "quiet_s": 0.0,
        "stack": None,
        "dropped_steps": 0,
    }
