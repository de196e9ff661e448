"""Long runs, made by repeating the steps of a short simulated one. Simulating every step would take hours."""

import copy
import json
from pathlib import Path

from mindspeed_perf.schema.files import STEPS_SUFFIX
from mindspeed_perf.schema.index import INDEX_SUFFIX, IndexBuilder
from tests.support.synthetic_job import write_run

_HEADER_BYTES = 4096
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def write_long_run(folder, job, steps, change=None, checkpoint_every=1000):
    """The job's own steps end the run and keep their spans. Copies of them, without spans, come before.

    `change(rank, line)` may edit any step's line; it replaces an inner object rather than change it.
    Without it, the healthy ranks of a stage share the same copies, which is far quicker.
    """
    copies = steps - job.steps
    write_run(folder, job.but(first_step=job.first_step + copies))
    slow_rank = getattr(job.fault, "rank", None)
    templates = {}
    for rank in range(job.world_size if copies else 0):
        path = Path(folder, f"rank-{rank:05d}", job.launch + STEPS_SUFFIX)
        header, names, *own = map(json.loads, path.read_bytes().splitlines())
        own_s = own[-1]["start_s"] + own[-1]["step_ms"] / 1e3 - own[0]["start_s"]
        earlier_s = own_s * copies / len(own)
        header["start_s"] -= earlier_s
        # Headers of one length put the copies at the same offsets, and so give them the same index entries.
        head = _File()
        head.put(header, _to_json(header).ljust(_HEADER_BYTES))
        head.put(names)

        stage = job.place_of(rank)[0]
        key = (stage, rank if change or rank == slow_rank else None)
        templates = {other: template for other, template in templates.items() if other[0] == stage}
        if key not in templates:
            templates[key] = _File(copy.deepcopy(head.builder))
            templates[key].builder.finish()
            for line in _copies(own, copies, earlier_s, checkpoint_every):
                if change and line["type"] == "step":
                    change(rank, line)
                templates[key].put(line)
        body = templates[key]

        tail = _File(copy.deepcopy(body.builder))
        for line in own:
            if change:
                change(rank, line)
            tail.put(line)
        with path.open("wb") as file:
            file.writelines((head.text, body.text, tail.text))
        if job.format > 1:
            index = head.builder.finish() + body.index + tail.index + tail.builder.finish()
            path.with_name(job.launch + INDEX_SUFFIX).write_bytes(index)


class _File:
    """A part of a step file, and the index entries that end in it."""

    def __init__(self, builder=None):
        self.builder, self.text, self.index = builder or IndexBuilder(), bytearray(), bytearray()

    def put(self, line, text=None):
        text = f"{text or _to_json(line)}\n".encode()
        self.text += text
        self.index += self.builder.add(text, line)


def _copies(own, count, seconds, checkpoint_every):
    for number in range(count):
        line = {**own[number % len(own)], "step": own[0]["step"] - count + number}
        line.pop("last", None)
        line["start_s"] = round(own[0]["start_s"] - seconds * (1 - number / count), 6)
        line["spans"] = [0, *line["spans"][1:]]  # A segment that has been rotated away.
        yield line
        if line["step"] % checkpoint_every == 0:
            yield {"type": "checkpoint", "time_s": line["start_s"], "step": line["step"], "elapsed_ms": 500}
