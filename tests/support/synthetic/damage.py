"""Spoils a run directory at random."""

import json

import numpy as np

from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, SPANS_SUFFIX, STEPS_SUFFIX
from tests.support.synthetic.files import RECORD

_NUMBERS = (0, -1, 1, 3, 0.5, 1e-320, 2**20, 2**31, 10**17, -(10**17), 1e308, 10**400, np.nan, np.inf)
_OTHERS = (None, True, "", "7", "nan", "\x1b[2J[/b]\ud800", [], [1, 2, 3], [[]], [{}], {}, {"name": {}})
_OPEN_SPANS = [{"name": "forward-compute", "kind": "forward", "microbatch": 1, "chunk": 1}]
_TROUBLE = {"time_s": 2e9, "step": 9, "open_spans": _OPEN_SPANS, "in_flight": [{"microbatch": 0}]}
_STALL = {
    "time_s": 1e11,
    "stack": ["frame\n"],
    "collective": {"op": "all_reduce", "group": "0"},
    "groups": [{"name": "0", "roles": ["world"], "members": [[0, 4, 1]], "sequence": 7}],
    "flight_recorder": [{"group": "0", "enqueued": 7, "started": 6}],
    "device": {"state": "behind", "step": 9, "open_spans": _OPEN_SPANS},
}
_ENDINGS = (None, None, {"how": "exit", "status": 3, "stack": ["frame\n"], **_TROUBLE})
_EVENTS = (
    {"type": "stall", "quiet_s": 400.0, **_TROUBLE},
    {"type": "checkpoint", "time_s": 2e9, "step": 2, "elapsed_ms": 40.0},
    {"type": "error", "error": "ValueError", **_TROUBLE},
    {"type": "oom", "error": "OutOfMemoryError", "memory": {"allocated_bytes": 1}, **_TROUBLE},
)


def edit_lines(path, change):
    """`change` returns a line's new content, or None to drop it."""
    lines = (change(json.loads(text)) for text in path.read_text().splitlines())
    path.write_text("".join(json.dumps(line) + "\n" for line in lines if line is not None))


def damage(folder, chance):
    """Values first, while the files can still be parsed, and then bytes."""
    step_files = sorted(folder.glob(f"*/*{STEPS_SUFFIX}"))
    for path in step_files:
        if chance.random() < 0.3:
            with path.open("a") as file:
                file.write(json.dumps(chance.choice(_EVENTS)) + "\n")
    heartbeats = sorted(folder.glob(f"*/*{HEARTBEAT_SUFFIX}"))
    for path in heartbeats:
        if chance.random() < 0.3:
            edit_lines(path, lambda beat: {**beat, **_TROUBLE, **_STALL, "ended": chance.choice(_ENDINGS)})
    for files in (step_files, heartbeats):
        for _ in range(chance.choice((0, 2, 8))):
            _spoil_a_value(files if chance.random() < 0.4 else [chance.choice(files)], chance)
    for path in sorted(folder.glob(f"*/*{SPANS_SUFFIX}")):
        if chance.random() < 0.3:
            _spoil_records(path, chance)
    for path in sorted(folder.glob("*/*")):
        if chance.random() < 0.15:
            _spoil_bytes(path, chance)


def _addresses(value, above=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*above, key)
        if key not in ("accepts", "versions"):  # Long lists that would draw most of the damage.
            yield from _addresses(value[key], (*above, key))


def _spoil_a_value(paths, chance):
    """The same in every file, and in one line or all that have it: a median hides a lone absurdity."""
    model = json.loads(chance.choice(paths[0].read_text().splitlines()))
    address = chance.choice(list(_addresses(model)))
    value = chance.choice(chance.choice((_NUMBERS, _OTHERS)))
    share = chance.choice((0.3, 1))

    def spoil(line):
        if chance.random() < share and address in _addresses(line):
            holder = line
            for key in address[:-1]:
                holder = holder[key]
            holder[address[-1]] = value
        return line

    for path in paths:
        edit_lines(path, spoil)


def _spoil_records(path, chance):
    records = np.fromfile(path, RECORD)
    for name in chance.sample(RECORD.names, 3):
        if RECORD[name].kind == "f":
            values = (0, -1, 3e38, -3e38, np.nan, np.inf, -np.inf)
        else:
            values = (0, 1, 7, 31, np.iinfo(RECORD[name]).min, np.iinfo(RECORD[name]).max)
        records[name][chance.randrange(5) :: chance.choice((1, 3, 50))] = chance.choice(values)
    records.tofile(path)


def _spoil_bytes(path, chance):
    data = bytearray(path.read_bytes())
    if chance.random() < 0.5:
        del data[chance.randrange(len(data)) :]
    else:
        for _ in range(chance.choice((1, 5, 100))):
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)
