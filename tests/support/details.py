"""Reads a step's detail spans straight from the files, as docs/run-format.md describes them."""

import numpy as np

from mindspeed_perf.schema.details import DETAIL_FIELDS, Group
from mindspeed_perf.schema.files import DETAILS_SUFFIX, SPANS_SUFFIX
from mindspeed_perf.schema.spans import SPAN_FIELDS
from tests.support.runs import lines


def records(folder, place, suffix, fields, rank=0):
    segment, first, count = place
    (path,) = folder.glob(f"rank-{rank:05d}/*.{segment:06d}{suffix}")
    return np.fromfile(path, [(name, "<" + code) for name, code in fields])[first : first + count]


class RecordedDetails:
    """`rows` has a dictionary for each detail span, with its name and group looked up."""

    def __init__(self, folder, step, rank=0):
        (self.line,) = (line for line in lines(folder, rank=rank) if line["step"] == step)
        self.spans = records(folder, self.line["spans"], SPANS_SUFFIX, SPAN_FIELDS, rank)
        names = [name for line in lines(folder, "names", rank) for name in line["names"]]
        groups = [Group(**group) for line in lines(folder, "groups", rank) for group in line["groups"]]
        self.rows = []
        if "details" in self.line:
            for record in records(folder, self.line["details"], DETAILS_SUFFIX, DETAIL_FIELDS, rank):
                row = dict(zip(record.dtype.names, record.tolist()))
                group = groups[row["group"]] if row["group"] >= 0 else None
                self.rows.append({**row, "name": names[row["name"]], "group": group})

    def where(self, **values):
        return [row for row in self.rows if all(row[key] == value for key, value in values.items())]
