"""Changes a written run, for what the simulated job does not produce."""

import json

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import SPAN_DTYPE
from mindspeed_perf.schema.files import SPANS_SUFFIX


def edit_lines(folder, kind, change, rank="*"):
    """Calls `change` on each line of that type. Where it returns False, the line goes."""
    for path in folder.glob(f"rank-{rank:0>5}/*.jsonl" if rank != "*" else "*/*.jsonl"):
        lines = [json.loads(text) for text in path.read_text().splitlines()]
        kept = [line for line in lines if line["type"] != kind or change(line) is not False]
        path.write_text("".join(json.dumps(line) + "\n" for line in kept))


def edit_spans(folder, change):
    """Calls `change` on each segment's records, which it changes in place."""
    for path in folder.glob(f"*/*{SPANS_SUFFIX}"):
        spans = np.fromfile(path, SPAN_DTYPE)
        change(spans)
        spans.tofile(path)


def run_out(folder, step, allocated_gib, rank=0):
    """The latest launch runs out of memory."""
    memory = {"allocated_bytes": allocated_gib * 2**30, "reserved_bytes": 78 * 2**30}
    event = {"type": "oom", "error": "OutOfMemoryError", "step": step, "time_s": 4e9, "memory": memory}
    with max(folder.glob(f"rank-{rank:05d}/*.jsonl")).open("a") as file:
        print(json.dumps({**event, "message": "CUDA out of memory. Tried to allocate 2.00 GiB."}), file=file)


def rename_everything(folder, name):
    edit_lines(folder, "run", lambda line: line.update(host=name))
    edit_lines(folder, "names", lambda line: line.update(names=[name] * len(line["names"])))


def stored_spans(folder):
    return np.concatenate([np.fromfile(path, SPAN_DTYPE) for path in folder.glob(f"*/*{SPANS_SUFFIX}")])
