"""Real `pretrain()` in CPU mode with a planted fault. The delays dwarf what a busy machine adds."""

import pytest

from tests.support.launch import JOBS, pretrain
from tests.support.runs import report_json

pytestmark = pytest.mark.slow

ONE_STAGE = "--pipeline-model-parallel-size 1"
TWO_STAGES = "--pipeline-model-parallel-size 2"
OVERLAPS = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
SLOW = "--plant slow_rank --plant-ms 80 --plant-rank"
PLANTS = {
    "slow rank, both overlaps": (2, f"{ONE_STAGE} {OVERLAPS} {SLOW} 1", "slow_rank", [1], 0),
    "slow rank, interleaved": (
        4,
        f"{TWO_STAGES} --num-layers-per-virtual-pipeline-stage 1 {SLOW} 1",
        "slow_rank",
        [1],
        0,
    ),
    "slow rank, last stage": (4, f"{TWO_STAGES} --sum-loss-over-replicas {SLOW} 3", "slow_rank", [3], 1),
    "slow rank, TP 2": (4, f"{ONE_STAGE} --tensor-model-parallel-size 2 {SLOW} 2", "slow_rank", [2, 3], 0),
    "slow loader": (2, "--plant data_wait --plant-ms 150 --plant-rank 1", "data_wait", [1], 1),
    "collections": (
        2,
        f"{ONE_STAGE} --plant gc_pause --plant-ms 300 --train-iters 16",
        "gc_pause",
        [0, 1],
        0,
    ),
    "uneven microbatches": (2, "--plant sequence_imbalance --plant-ms 50", "sequence_imbalance", [], None),
    "heavy last stage": (
        2,
        "--plant stage_imbalance --plant-ms 40 --plant-layer-ms 10",
        "stage_imbalance",
        [1],
        1,
    ),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_the_planted_fault_is_named_first_in_the_right_place(tmp_path, plant):
    processes, flags, *expected = PLANTS[plant]
    options = {
        "nproc": processes,
        "script": JOBS / "planted_job.py",
        "env": {"MINDSPEED_PERF_DIR": tmp_path / "run"},
    }
    pretrain(tmp_path, f"--train-iters 10 {flags}", **options).check()
    report = report_json(tmp_path / "run")
    first = report["findings"][0]
    assert [first["cause"], first["ranks"], first["stage"]] == expected, report["findings"]
    assert first["gain_fraction"] is not None
    if plant.startswith("slow rank"):
        assert "stage_imbalance" not in [finding["cause"] for finding in report["findings"]]
    if plant == "heavy last stage":
        assert first["flags"] == ["--decoder-first-pipeline-num-layers", "3"]
