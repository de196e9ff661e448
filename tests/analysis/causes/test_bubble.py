"""The measured bubble equals the formula, from real timers and the real recorder on a simulated device."""

import sys
from types import SimpleNamespace

import pytest

import mindspeed_perf as perf
from mindspeed_perf.analysis.simulation.schedules import Interleaved, OneForwardOneBackward
from tests.support import internals
from tests.support.runs import report_json
from tests.support.simulated_device import SimulatedDevice

pytestmark = pytest.mark.slow
COST_MS = {"forward": 10.0, "backward": 20.0}


def order_of(stage, stages, chunks, microbatches):
    schedule = (Interleaved if chunks > 1 else OneForwardOneBackward)(stages, chunks)
    return [
        (kind.key, chunk, microbatch) for kind, chunk, microbatch in schedule.actions(stage, microbatches)
    ]


def start_times(stages, chunks, microbatches):
    """When each piece of work can start, with free transfers."""
    queues = [order_of(stage, stages, chunks, microbatches) for stage in range(stages)]
    free_ms, ends, starts = [0.0] * stages, {}, {}
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                direction, chunk, microbatch = queue[0]
                depth = chunk * stages + stage
                source = depth + (-1 if direction == "forward" else 1)
                if 0 <= source < stages * chunks and (direction, source, microbatch) not in ends:
                    break
                starts[stage, queue.pop(0)] = begin = max(
                    free_ms[stage], ends.get((direction, source, microbatch), 0)
                )
                free_ms[stage] = ends[direction, depth, microbatch] = begin + COST_MS[direction]
    return starts, max(free_ms)


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("stages", range(2, 9))
def test_the_measured_bubble_equals_the_formula(megatron, patch, monkeypatch, tmp_path, stages, chunks):
    microbatches = 2 * stages
    starts, step_ms = start_times(stages, chunks, microbatches)
    model = [object() for _ in range(chunks)]
    # Each stage runs in turn on a machine of its own, and is told when its peers' messages arrive.
    for stage in range(stages):
        layout = SimpleNamespace(
            get_pipeline_model_parallel_rank=lambda stage=stage: stage,
            get_pipeline_model_parallel_world_size=lambda: stages,
        )
        monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", layout)
        with SimulatedDevice("npu" if stages % 2 else "cuda").installed() as sim:
            internals.forget_the_device()
            sim.use_device()
            patch(MINDSPEED_PERF_DIR=tmp_path / "run", RANK=stage, WORLD_SIZE=stages)
            timers = megatron.timers.Timers(0, "max")
            forward_step = internals.step_recording().forward_step.around(lambda data, chunk: None, model)
            for step in range(3):
                with perf.record_step():
                    for work in order_of(stage, stages, chunks, microbatches):
                        direction, chunk, _ = work
                        timers(f"{direction}-recv", log_level=2).start()
                        sim.launch_until(step * step_ms + starts[stage, work])
                        timers(f"{direction}-recv").stop()
                        timers(f"{direction}-compute", log_level=2).start()
                        if direction == "forward":
                            forward_step(None, model[chunk])
                        sim.launch(COST_MS[direction])
                        timers(f"{direction}-compute").stop()
                    sim.wait_until((step + 1) * step_ms)
            perf.undo()

    report = report_json(tmp_path / "run")
    formula = (stages - 1) / (chunks * microbatches + stages - 1)
    assert report["theoretical_bubble_fraction"] == pytest.approx(formula, abs=1e-6)
    assert report["measured_bubble_fraction"] == pytest.approx(formula, abs=0.01)
    assert [entry["idle_fraction"] for entry in report["stages"]] == pytest.approx(
        [formula] * stages, abs=0.01
    )
    assert (report["ranks"], report["job"]["launches"]) == (stages, 1)
