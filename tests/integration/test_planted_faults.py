"""Real `pretrain()` with a planted fault: on the simulated cluster, and in CPU mode for real collections."""

from dataclasses import replace
from pathlib import Path

import pytest

from mindspeed_perf import demo
from tests.support.launch import pretrain
from tests.support.runs import report_json
from tests.support.simulated_cluster import Costs, HostPause, Job, SlowDevice, SlowLink, UnevenMicrobatches
from tests.support.simulated_cluster.layouts import INTERLEAVED, OVERLAPS, TWO_STAGES

pytestmark = pytest.mark.slow

DEMO_PLANTS = Path(demo.__file__).with_name("plants.py")
PIPELINE = Job(2, TWO_STAGES)
# The job, its fault, and the finding's cause, ranks and stage.
PLANTS = {
    "slow rank, both overlaps": (Job(2, OVERLAPS), SlowDevice([1], 1.5), "slow_rank", [1], 0),
    "slow rank, interleaved": (INTERLEAVED, SlowDevice([1], 1.5), "slow_rank", [1], 0),
    "slow rank, last stage": (
        Job(4, f"{TWO_STAGES} --sum-loss-over-replicas"),
        SlowDevice([3], 1.5),
        "slow_rank",
        [3],
        1,
    ),
    "slow rank, TP 2": (
        Job(4, "--tensor-model-parallel-size 2 --num-layers 2"),
        SlowDevice([2], 1.5),
        "slow_rank",
        [2],
        0,
    ),
    "slow loader": (PIPELINE, HostPause(1, 30, phase="data", microbatch=None), "data_wait", [1], 1),
    "uneven microbatches": (PIPELINE, UnevenMicrobatches(), "sequence_imbalance", [], None),
}
SLEEPING_IN_VIRTUAL_TIME = """
    import time
    real_sleep = time.sleep

    def sleep(seconds):
        if rank.place.phase == "data":
            rank.device.host_work(seconds * 1e3)
        elif rank.open_pass is not None:
            rank.compute("plant", seconds * 1e3)
        else:
            real_sleep(seconds)

    time.sleep = sleep
"""


def place_of(finding):
    return [finding["cause"], finding["ranks"], finding["stage"]]


@pytest.mark.parametrize("plant", PLANTS)
def test_the_planted_fault_is_named_first_in_the_right_place(cluster, plant):
    job, fault, *expected = PLANTS[plant]
    faulty = cluster.run(replace(job, faults=[fault]))
    findings = report_json(faulty.run)["findings"]
    assert place_of(findings[0]) == expected, findings
    assert "stage_imbalance" not in [finding["cause"] for finding in findings]
    if isinstance(fault, UnevenMicrobatches):
        # A few draws do not average one, so the healthy twin does a different amount of work.
        assert findings[0]["gain_fraction"] > 0
    else:
        assert findings[0]["gain_fraction"] == pytest.approx(faulty.cost_against(cluster.run(job)), abs=0.02)


@pytest.mark.parametrize(
    ("bucket", "flags"),
    [("", None), ("--ddp-bucket-size 20000", ["--overlap-grad-reduce"])],
    ids=["one", "many"],
)
def test_an_exposed_gradient_sync_gets_the_flag_if_its_buckets_can_be_hidden(cluster, bucket, flags):
    job = Job(2, bucket, faults=[SlowLink([0, 1], 10, "DATA_PARALLEL")])
    exposed = cluster.run(job)
    first = report_json(exposed.run)["findings"][0]
    assert first["cause"] == "exposed_communication" and "--overlap-grad-reduce" in first["advice"]
    assert first["flags"] == flags
    saved = exposed.cost_against(cluster.run(replace(job, flags=f"{bucket} --overlap-grad-reduce")))
    assert (first["figures"]["hidden_fraction"] or 0) == pytest.approx(saved, abs=0.03)


def test_a_heavy_last_stage_gains_what_the_advised_split_promises(cluster):
    job = replace(PIPELINE, costs=Costs(output_layer_us=250))
    heavy = cluster.run(job)
    first = report_json(heavy.run)["findings"][0]
    assert place_of(first) == ["stage_imbalance", [1], 1]
    assert first["flags"] == ["--decoder-first-pipeline-num-layers", "3"]
    even = cluster.run(replace(job, flags=" ".join([job.flags, *first["flags"]])))
    assert first["gain_fraction"] == pytest.approx(heavy.cost_against(even), abs=0.02)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--plant-ms 80 --plant-rank 1", ["slow_rank", [1], 0]),
        (f"--plant-ms 150 --plant-rank 1 {TWO_STAGES}", ["data_wait", [1], 1]),
        (f"--plant-ms 50 {TWO_STAGES}", ["sequence_imbalance", [], None]),
        (f"--plant-ms 50 --plant-layer-ms 10 {TWO_STAGES}", ["stage_imbalance", [1], 1]),
    ],
    ids=["slow_rank", "data_wait", "sequence_imbalance", "stage_imbalance"],
)
def test_the_demos_plant_is_named_first(cluster, flags, expected):
    job = Job(2, f"--plant {expected[0]} {flags}", script=DEMO_PLANTS, hook=SLEEPING_IN_VIRTUAL_TIME)
    findings = report_json(cluster.run(job).run)["findings"]
    assert place_of(findings[0]) == expected, findings


def test_collections_at_different_moments_cost_what_they_pause(cluster):
    hook = """
        import gc

        def collect(place):
            if (place.phase, place.microbatch, place.step % 2) == ("forward", 0, place.rank):
                gc.collect(0)

        rank.on_entering.append(collect)
        gc.callbacks.append(lambda at, _: at == "stop" and rank.open_pass and rank.device.host_work(100))
    """
    paused = cluster.run(replace(PIPELINE, hook=hook))
    first = report_json(paused.run)["findings"][0]
    assert place_of(first) == ["gc_pause", [0, 1], None]
    assert first["gain_fraction"] == pytest.approx(paused.cost_against(cluster.run(PIPELINE)), abs=0.03)


def test_real_collections_are_named_first(tmp_path):
    """In CPU mode. The pauses dwarf what a busy machine adds."""
    flags = "--pipeline-model-parallel-size 1 --plant gc_pause --plant-ms 300 --train-iters 16"
    script = tmp_path / "job.py"
    # Python times its collections by the size of the heap, without the frozen part.
    script.write_text(
        f"import gc, runpy; gc.unfreeze(); runpy.run_path({str(DEMO_PLANTS)!r}, run_name='__main__')"
    )
    pretrain(tmp_path, flags, script=script, env={"MINDSPEED_PERF_DIR": tmp_path / "run"}).check()
    findings = report_json(tmp_path / "run")["findings"]
    assert place_of(findings[0]) == ["gc_pause", [0, 1], 0], findings
    assert findings[0]["gain_fraction"] is not None
