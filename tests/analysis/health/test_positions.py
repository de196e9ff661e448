"""Which ranks are in trouble, where, and which of them stand out, from what format 1 records."""

import json
import time

import pytest

from mindspeed_perf.analysis.health import liveness
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import Job, write_run

SCHEDULE = {"name": "forward-backward", "kind": "other"}
FORWARD = {"name": "forward-compute", "kind": "forward", "microbatch": 2, "chunk": 1}
RECEIVE = {"name": "forward-recv", "kind": "p2p"}


@pytest.fixture
def steps_files(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "_LONGEST_WAIT_S", 0)
    write_run("run", Job(stages=4, microbatches=4, steps=5))
    return sorted(tmp_path.glob(f"run/*/*{STEPS_SUFFIX}"))


def beat(steps_file, *spans, **changes):
    heartbeat = {"state": "running", "time_s": time.time(), "step": 6, "open_spans": spans, **changes}
    path = steps_file.with_name(steps_file.name.replace(STEPS_SUFFIX, HEARTBEAT_SUFFIX))
    path.write_text(json.dumps(heartbeat))


def groups(*keys):
    return [tuple(group[key] for key in keys) for group in report_json("run")["health"]["groups"]]


def test_the_rank_that_the_others_wait_for_comes_first(steps_files):
    for rank, path in enumerate(steps_files):
        inner = FORWARD if rank == 2 else {**RECEIVE, "microbatch": rank}
        beat(path, SCHEDULE, inner, quiet_s=300, stack=[f"frame {depth}\n" for depth in range(9)])
    assert groups("ranks", "state", "where", "waits", "differs") == [
        ([2], "stalled", "forward-compute (microbatch 2, chunk 1)", False, True),
        ([0, 1, 3], "stalled", "forward-recv", True, False),
    ]
    text = report_text("run")
    assert "Suspect: rank 2 (" in text and "no progress for 5.0 min." in text and "Ranks 0-1, 3 (" in text
    assert text.count("frame 8") == 1 and "frame 2" not in text


@pytest.mark.parametrize(
    ("step", "spans", "expected"),
    [
        (6, [], (6, "no timed span")),
        (6, [SCHEDULE], (6, "forward-backward")),
        (3, [SCHEDULE, FORWARD], (6, "no timed span")),
    ],
    ids=["between spans", "in the schedule", "older than the step file"],
)
def test_ranks_that_fell_silent_together_do_not_differ(steps_files, step, spans, expected):
    for path in steps_files:
        beat(path, *spans, step=step, time_s=0)
    assert groups("state", "step", "where", "stack", "differs") == [("stopped", *expected, None, False)]


@pytest.mark.slow
@pytest.mark.parametrize(("time_s", "state"), [(4e9, "failed"), (1, "running")], ids=["fatal", "survived"])
def test_out_of_memory_is_a_failure_unless_a_step_followed(steps_files, time_s, state):
    event = {"type": "oom", "error": "OutOfMemoryError", "step": 6, "time_s": time_s}
    event.update(open_spans=[SCHEDULE, FORWARD], in_flight=[{}, {}], memory={"allocated_bytes": 2**31})
    with open(steps_files[1], "a") as file:
        print(json.dumps(event), file=file)
    for path in steps_files:
        beat(path)
    assert report_json("run")["health"]["state"] == state
    assert groups("ranks", "error", "differs") == (
        [([1], "OutOfMemoryError", True)] if state == "failed" else []
    )
    assert (
        "Rank 1 ran out of memory in step 6, in forward-compute (microbatch 2, chunk 1): "
        "2.0 GiB allocated, - reserved, microbatches in flight: 2."
    ) in report_text("run")
