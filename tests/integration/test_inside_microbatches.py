"""What the report makes of detail steps that real `pretrain()` recorded."""

from dataclasses import replace

import pytest

from tests.support.launch import DEFAULT_MEGATRON, ROOT, run_python
from tests.support.runs import report_json
from tests.support.simulated_cluster import SlowDevice
from tests.support.simulated_cluster.layouts import EP2_MOE, INTERLEAVED, TP2
from tests.support.simulated_cluster.routing import routing

pytestmark = pytest.mark.slow

CASES = ROOT.parent / "shared" / "cases"


def places(report):
    return [(finding["cause"], finding["ranks"]) for finding in report["findings"]]


@pytest.mark.parametrize(
    ("job", "axis", "group"),
    [(TP2, "tp", "TENSOR_MODEL_PARALLEL"), (EP2_MOE, "ep", "EXPERT_"), (INTERLEAVED, "dp", "DATA_PARALLEL")],
    ids=["tp", "ep", "overlapped dp"],
)
def test_the_breakdown_follows_the_cost_model(cluster, job, axis, group):
    outcome = cluster.run(job)
    stage, truths = report_json(outcome.run)["stages"][0], outcome.truths[:2]
    exposed = stage["communication_by_group"][axis]
    assert exposed["exposed_ms"] == pytest.approx(
        sum(one.exposed_ms(3, group) for one in truths) / 2, rel=0.02
    )
    calls = [
        call for one in truths for call in one.communications if call.place.step == 3 and group in call.group
    ]
    # These replicas arrive together. What the cluster notes for them is the queue of their own buckets.
    wait_ms = 0 if axis == "dp" else sum(call.peer_wait_ms for call in calls) / 2
    assert exposed["wait_ms"] == pytest.approx(wait_ms, abs=0.05 * exposed["exposed_ms"])
    assert 0 < exposed["bus_bytes_per_second"] <= job.costs.bytes_per_ms * 1e3

    passes = truths[0].passes_of(3, "forward") + truths[0].passes_of(3, "backward")
    attention_ms = sum(one.work_ms["attention"] + one.work_ms["core_attention"] for one in passes)
    assert stage["compute_by_part_ms"]["attention"] == pytest.approx(attention_ms, rel=0.02)
    assert stage["not_measured"] == {}
    assert all(
        layer["parameters"] and layer["activation_bytes"] for layer in stage["layers"] if layer["layer"]
    )


def test_a_slow_rank_of_a_single_tp_group_is_named_alone(cluster):
    slow, healthy = cluster.run(replace(TP2, faults=[SlowDevice([1], 1.5)])), cluster.run(TP2)
    report = report_json(slow.run)
    assert places(report) == [("slow_rank", [1])] and places(report_json(healthy.run)) == []
    assert report["findings"][0]["gain_fraction"] == pytest.approx(
        slow.cost_against(healthy, [2, 3]), abs=0.02
    )


def test_drifting_routing_is_told_from_a_slow_device(cluster):
    job = replace(EP2_MOE, steps=8, hook=routing("step / 9"), faults=[SlowDevice([1], 1.3)])
    report = report_json(cluster.run(replace(job, env={"MINDSPEED_PERF_DETAIL_EVERY": 2})).run)
    assert sorted(places(report)) == [("expert_imbalance", [0]), ("slow_rank", [1])]
    (uneven,) = (one for one in report["findings"] if one["cause"] == "expert_imbalance")
    assert uneven["figures"]["growing"] and uneven["figures"]["load"] == pytest.approx(1 + 8 / 9, abs=0.03)
    assert "--moe-aux-loss-coeff 1e-2" in uneven["advice"]


@pytest.mark.parametrize(
    ("case", "expected"), [("slow_tp_rank", ("slow_rank", [1])), ("routing_drift", ("expert_imbalance", [0]))]
)
def test_the_reference_cases_in_cpu_mode(tmp_path, case, expected):
    if not CASES.is_dir():
        pytest.skip("the cases are not beside this checkout")
    done = run_python(CASES / "launch.py", DEFAULT_MEGATRON, args=[CASES / f"{case}.py", tmp_path / "job"])
    assert "the job ended with 0" in done.output, done.output
    report = report_json(tmp_path / "job" / "run")
    assert places(report)[0] == expected, report["findings"]
    assert report["findings"][0]["figures"].get("growing", True)
