"""Long runs, made by repeating the steps of a short simulated one. Simulating every step would take hours."""

import json
from pathlib import Path

from mindspeed_perf.schema.files import STEPS_SUFFIX
from mindspeed_perf.schema.index import INDEX_SUFFIX, IndexBuilder
from tests.support.synthetic_job import write_run

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def write_long_run(folder, job, steps, change=None, checkpoint_every=1000):
    """The job's own steps end the run and keep their spans. Copies of them, without spans, come before.

    `change(rank, line)` may edit any step's line; it replaces an inner object rather than change it.
    """
    first_step, copies = job.first_step, steps - job.steps
    write_run(folder, job.but(first_step=first_step + copies))
    for rank in range(job.world_size):
        lengthen(
            Path(folder, f"rank-{rank:05d}", job.launch + STEPS_SUFFIX), copies, change, checkpoint_every
        )


def lengthen(path, copies, change=None, checkpoint_every=1000):
    """Puts that many steps before those of a step file, and writes its index if its format has one."""
    header, names, *own = map(json.loads, path.read_bytes().splitlines())
    own_s = own[-1]["start_s"] + own[-1]["step_ms"] / 1e3 - own[0]["start_s"]
    earlier_s = own_s * copies / len(own)
    builder, index = IndexBuilder(), bytearray()
    with path.open("wb", buffering=2**20) as file:

        def put(line, text=None):
            text = (text or _to_json(line) + "\n").encode()
            file.write(text)
            index.extend(builder.add(text, line))

        put({**header, "start_s": header["start_s"] - earlier_s})
        put(names)
        models = [{key: value for key, value in line.items() if key != "last"} for line in own]
        for model in models:
            model["spans"] = [0, *model["spans"][1:]]  # A segment that has been rotated away.
        endings = [_to_json(model).split(",", 3)[3] for model in models]
        for number in range(copies):
            line = {**models[number % len(own)], "step": own[0]["step"] - copies + number}
            line["start_s"] = round(own[0]["start_s"] - earlier_s * (1 - number / copies), 6)
            if change is None:
                start = f'{{"type":"step","step":{line["step"]},"start_s":{line["start_s"]},'
                put(line, f"{start}{endings[number % len(own)]}\n")
            else:
                change(header["rank"], line)
                put(line)
            if line["step"] % checkpoint_every == 0:
                put(
                    {"type": "checkpoint", "time_s": line["start_s"], "step": line["step"], "elapsed_ms": 500}
                )
        for line in own:
            if change is not None:
                change(header["rank"], line)
            put(line)
    if header["format"] > 1:
        Path(str(path)[: -len(STEPS_SUFFIX)] + INDEX_SUFFIX).write_bytes(index + builder.finish())
