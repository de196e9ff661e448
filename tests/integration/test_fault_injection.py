"""An exception at every hook point, on one rank only, costs one warning and changes no loss."""

import ast
import re

import pytest

from tests.support.launch import JOBS, ROOT, pretrain

FLAGS = (
    "--train-iters 90 --eval-interval 5 --num-layers-per-virtual-pipeline-stage 1 --timing-log-level 1 "
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --log-timers-to-tensorboard "
    "--recompute-granularity selective --global-batch-size 4"
)
SETTINGS = {
    "MINDSPEED_PERF_CLEAN": "always",
    "MINDSPEED_PERF_DETAIL_EVERY": "1",
    "MINDSPEED_PERF_GC": "2",
    "MINDSPEED_PERF_MARKERS": "1",
}
# They need an exception of the job's own, another release, a loop on megatron.core, a graph or a device.
OUT_OF_REACH = {
    "_raised",
    "interrupt_shadows",
    "check",
    "listener",
    "pause",
    "has_training_graph",
    "_graph_replayed",
}
OUT_OF_REACH |= {"_read_while_busy", "_steps_stopped", "_stand_aside_for_graph"}
# They need an in-process restart or a checkpoint.
OUT_OF_REACH |= {"_set_up_began", "_launch_began", "write_events"}
# A detail step's hooks share this call. See the last line, and detail/test_collectives.py.
OUT_OF_REACH |= {"action"}
# They need a stall, a fork or an exit. test_stalls.py and test_endings.py inject these.
OUT_OF_REACH |= {"ask", "collective_in", "read_groups", "read_flight_recorder", "_ask_device"}
OUT_OF_REACH |= {"_note_exit", "_note_end_of_script", "arm"}
# It needs a request for a trace. features/test_profile.py makes a trace fail.
OUT_OF_REACH |= {"finish_trace"}


def guarded_names():
    """The name of everything that the source hands to `attempt` or `connect`."""
    names = set()
    for path in (ROOT / "mindspeed_perf").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            place = {"attempt": 0, "connect": 1}.get(getattr(getattr(node, "func", None), "attr", None))
            if place is not None and len(node.args) > place and not isinstance(node.args[place], ast.Lambda):
                names.add(ast.unparse(node.args[place]).rpartition(".")[2])
    return names


@pytest.mark.slow
def test_training_outlives_a_fault_at_every_hook_point(tmp_path):
    stock = pretrain(tmp_path / "stock", FLAGS, patched=False).check()
    run = pretrain(tmp_path / "ours", FLAGS, script=JOBS / "faulty_job.py", env=SETTINGS, timeout=900).check()
    assert run.losses == stock.losses and len(run.losses) == 90

    points = re.findall(r"^injected (.*)$", run.output, re.MULTILINE)
    warned = re.findall(
        r"warning on rank 1: .* turned off after an error \(ZeroDivisionError: (.*)\)", run.output
    )
    assert sorted(warned) == sorted(points) and "warning on rank 0" not in run.output
    reached = {point.rpartition(":")[2] for point in points}
    assert guarded_names() - OUT_OF_REACH - reached == set()
    assert {"install", "_at_first_lookup", "encode", "write", "read", "_on_collection"} <= reached
    assert {"hook", "_if_sampled", "_begin_backward", "_time_run_function", "_switch_open_part"} <= reached
