"""Writes a simulated job's detail steps as the recorder would."""

import numpy as np

from mindspeed_perf.schema.details import DETAIL_FIELDS
from mindspeed_perf.schema.files import DETAILS_SUFFIX, segment_name
from mindspeed_perf.schema.spans import SAMPLED, SpanKind

RECORD = np.dtype([(name, "<" + code) for name, code in DETAIL_FIELDS])


class DetailFiles:
    def __init__(self, job, stage, stretch, names, spans):
        """Adds the details' names to `names`, and marks the sampled passes in `spans`."""
        self._job = job
        self._rows = [
            row for row in np.flatnonzero(stretch.steps) if job.is_detail_step(job.first_step + row)
        ]
        if not self._rows:
            return
        details = stretch.details
        names += dict.fromkeys(detail.name for detail in details if detail.name not in names)
        place_of = {
            (span.kind == SpanKind.FORWARD, span.chunk, span.microbatch): place
            for place, span in enumerate(stage.spans)
            if place in stretch.places and span.kind in (SpanKind.FORWARD, SpanKind.BACKWARD)
        }
        self._records = np.zeros((len(details), len(self._rows), job.dp, job.tp), RECORD)
        self._records["step"] = job.first_step + np.reshape(self._rows, (-1, 1, 1))
        self._records["flags"] = SAMPLED
        for record, detail in zip(self._records, details):
            for key in ("kind", "parent", "group", "layer", "sequence", "bytes", "parameters"):
                record[key] = getattr(detail, key)
            record["name"], record["span"] = names.index(detail.name), place_of[detail.span]
            record["chunk"], record["microbatch"] = detail.span[1:]
            record["tokens"] = np.broadcast_to(detail.tokens, stage.costs.shape)[self._rows]
            record["host_start_ms"] = record["device_start_ms"] = detail.start_ms[self._rows]
            record["host_ms"] = record["device_ms"] = detail.length_ms[self._rows]
            spans["flags"][place_of[detail.span], self._rows] |= SAMPLED

    def write(self, home, rank, kept, lines):
        """`kept` says which spans occurred, by step. Their `lines` gain what points at its details."""
        if not self._rows:
            return
        job, (_, dp_rank, tp_rank) = self._job, self._job.place_of(rank)
        for nth, row in enumerate(self._rows):
            records, line = self._records[:, nth, dp_rank, tp_rank].copy(), lines[row]
            records["span"] = (np.cumsum(kept[row]) - 1)[records["span"]]
            segment, first = line["spans"][0], 0
            if (home / segment_name(job.launch, segment)).exists():
                with open(home / segment_name(job.launch, segment, DETAILS_SUFFIX), "ab") as file:
                    first = file.tell() // RECORD.itemsize
                    file.write(records.tobytes())
            line.update(details=[segment, first, len(records)], detail_step=True)
            if job.not_measured:
                line["not_measured"] = job.not_measured
