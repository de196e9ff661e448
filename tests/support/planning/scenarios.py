"""The jobs and changes of benchmarks/plan_accuracy.py. A seed draws their sizes, costs and link speeds."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from typing import Sequence

from tests.support.launch import JOBS
from tests.support.simulated_cluster import Costs, Job

STAGES = "--pipeline-model-parallel-size"
CHUNK_LAYERS = "--num-layers-per-virtual-pipeline-stage"
FIRST_LAYERS, LAST_LAYERS = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
SHARDED = "--use-distributed-optimizer"
EXPERTS = "--num-experts 2 --moe-router-topk 2 --moe-token-dispatcher-type alltoall --disable-bias-linear"
MTP = "--mtp-num-layers 1 --position-embedding-type rope --no-rope-fusion"
#: The question that asks for the search's best configuration.
SEARCH = ""


@dataclass(frozen=True)
class Scenario:
    name: str
    job: Job
    #: Each is what follows the run's directory on the command line.
    questions: Sequence[str]
    #: The device's memory, over what the job reserves. None for plenty.
    room: float | None = None
    #: The flags of a launch before this one, whose checkpoint it resumes.
    earlier_flags: str | None = None


def recomputing(method: str, layers: int) -> str:
    return f"--recompute-granularity full --recompute-method {method} --recompute-num-layers {layers}"


def draw(seed: int) -> list[Scenario]:
    chance = random.Random(seed)
    return [
        scenario
        for family in (_heavy_output_layer, _slow_links, _recomputing, _unequal_layers, _others, _tight)
        for scenario in family(chance)
    ]


def _job(chance, ranks, flags, *, output_layers=0.3, transfer_layers=0.04, hidden_sizes=(48, 64, 80)):
    """The output layer and a transfer between stages cost about that many layers' forwards."""

    def about(value):
        return value * 1.5 ** chance.uniform(-1, 1)

    hidden, length = chance.choice(hidden_sizes), chance.choice((48, 64, 80))
    attention_us, core_attention_us, mlp_us = about(40), about(25), about(75)
    layer_us = attention_us + core_attention_us + mlp_us
    costs = Costs(
        attention_us=attention_us,
        core_attention_us=core_attention_us,
        mlp_us=mlp_us,
        experts_us=about(1.5 * mlp_us),
        output_layer_us=about(output_layers * layer_us),
        kernel_ms=about(0.3),
        optimizer_ns_per_parameter=about(150),
        latency_ms=about(0.1),
        bytes_per_ms=4 * hidden / about(transfer_layers * layer_us / 1e3),
    )
    model = (
        f"--hidden-size {hidden} --seq-length {length} --max-position-embeddings {length} "
        f"--vocab-size {chance.choice((512, 1024, 2048)) - 1} --eval-iters 0"
    )
    return Job(ranks, f"{model} {flags}", costs=costs, script=JOBS / "planned_job.py", timeout_s=600)


def _heavy_output_layer(chance):
    job = _job(chance, 2, f"{STAGES} 2 --num-layers 8", output_layers=2.5)
    yield Scenario(
        "heavy output layer",
        job,
        [
            f"-- {LAST_LAYERS} {chance.choice((2, 3))}",
            "-- --pipeline-model-parallel-layout Ett|ttt|tt|tL",
            "-- --recompute-granularity selective",
            f"-- {recomputing('block', chance.choice((1, 2, 3)))}",
            f"-- --global-batch-size {chance.choice((4, 12))}",
            "-- --micro-batch-size 1",
            "-- --micro-batch-size 4",
            "--devices 4",
            SEARCH,
        ],
    )
    without_details = replace(job, env={"MINDSPEED_PERF_DETAIL_EVERY": 0})
    yield Scenario("no detail steps", without_details, [f"-- {LAST_LAYERS} 3", SEARCH])
    yield Scenario("two sizes", job, ["-- --micro-batch-size 4"], earlier_flags="--micro-batch-size 1")


def _slow_links(chance):
    job = _job(chance, 4, f"{STAGES} 2 --num-layers 4 --global-batch-size 16", transfer_layers=0.5)
    yield Scenario(
        "slow links",
        job,
        [
            f"-- {STAGES} 4",
            f"-- {STAGES} 1 {SHARDED}",
            f"-- {CHUNK_LAYERS} 1",
            f"-- {SHARDED} --overlap-grad-reduce --overlap-param-gather",
            SEARCH,
        ],
    )
    job = _job(chance, 2, "--num-layers 4 --bf16 --ddp-bucket-size 20000", transfer_layers=0.5)
    yield Scenario("bf16", job, [f"-- {STAGES} 2", f"-- {SHARDED}", "-- --overlap-grad-reduce", SEARCH])


def _recomputing(chance):
    flags = f"{STAGES} 2 --num-layers 8 {recomputing('uniform', 1)} --untie-embeddings-and-output-weights"
    questions = [f"-- {recomputing('block', 1)}", "--without --recompute-granularity", SEARCH]
    yield Scenario("recomputing", _job(chance, 2, flags), questions)


def _unequal_layers(chance):
    dense = chance.choice((2, 3, 4))
    pattern = ",".join("0" * dense + "1" * (6 - dense))
    job = _job(chance, 2, f"{STAGES} 2 --num-layers 6 {EXPERTS} --moe-layer-freq [{pattern}]")
    yield Scenario("dense, then MoE", job, [f"-- {FIRST_LAYERS} 4", SEARCH])
    job = _job(chance, 2, f"{STAGES} 2 --num-layers 6 {MTP}", output_layers=0.7)
    yield Scenario("MTP", job, [f"-- {LAST_LAYERS} 2", SEARCH])


def _others(chance):
    job = _job(chance, 2, f"{STAGES} 2 --num-layers 8 {CHUNK_LAYERS} 2", transfer_layers=0.15)
    yield Scenario(
        "interleaved",
        job,
        [f"-- {CHUNK_LAYERS} 1", f"--without {CHUNK_LAYERS}", f"-- {recomputing('uniform', 2)}"],
    )
    job = _job(chance, 4, f"{STAGES} 4 --num-layers 8")
    yield Scenario("four stages", job, [f"-- {CHUNK_LAYERS} 1", f"-- {STAGES} 2"])
    job = _job(chance, 4, f"{STAGES} 2 --tensor-model-parallel-size 2 --num-layers 4", output_layers=2)
    yield Scenario("TP 2", job, [f"-- {recomputing('uniform', 1)}", SEARCH])


def _tight(chance):
    """Larger models, or the allocator's segments would be most of the device."""
    flags = f"{STAGES} 2 --num-layers 8 --micro-batch-size 3 --global-batch-size 12"
    job = _job(chance, 2, flags, output_layers=2.5, hidden_sizes=(96, 128))
    yield Scenario("nearly full", job, [f"-- {LAST_LAYERS} 3", SEARCH], room=1.04)
    job = replace(job, flags=f"{job.flags} {recomputing('uniform', 1)}")
    yield Scenario("recomputing to fit", job, [SEARCH], room=chance.uniform(1.2, 1.5))
