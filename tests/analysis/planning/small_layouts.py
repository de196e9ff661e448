"""Small random jobs, and their best configuration by trying everything. No part of the search is used."""

import itertools
import random
from dataclasses import replace

from mindspeed_perf.analysis.planning.planner import Planner
from mindspeed_perf.analysis.planning.recorded_job import recorded_job
from mindspeed_perf.analysis.planning.search import Choice
from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.stacks.configuration.choices import (
    Overlap,
    Placement,
    Recomputation,
    RecomputeMethod,
    Refusal,
)
from tests.support.synthetic_job import Job, StageImbalance, write_run

STACKS = {
    "0.17": {},
    "0.12": {"megatron": "0.12.1"},
    "llm": {"megatron": "0.12.1", "mindspeed": "0.12.1", "mindspeed_llm": "2.3.0"},
}
_SWITCHES = {Choice.OVERLAP, Choice.OPTIMIZER_SHARDING}
_SIZES = {Choice.SPLIT, Choice.INTERLEAVING, Choice.PIPELINE_SIZE}


def random_planner(folder, seed):
    """And the choices to vary: as many as can be tried in about a second."""
    draw = random.Random(seed)
    stack = list(STACKS)[seed % len(STACKS)]
    stages, dp, layers = draw.choice([(2, 2, 4), (2, 2, 6), (4, 1, 8), (3, 1, 9), (2, 1, 8), (4, 2, 8)])
    job = Job(
        stages=stages,
        dp=dp,
        layers=layers,
        microbatches=stages * draw.choice([1, 2, 3]),
        steps=10,
        noise=0.005,
        seed=seed,
        transfer_ms=draw.choice([0.1, 1, 4]),
        grad_sync_ms=draw.choice([2, 30]),
        fault=draw.choice([None, StageImbalance(factor=draw.uniform(1.1, 2))]),
        detail_every=draw.choice([None, 5, 5]),
        versions=STACKS[stack],
        device={"total_bytes": draw.choice([46, 52, 60, 80, 200]) * 2**30},
    )
    write_run(folder, job)
    run = open_run([folder])
    recorded = recorded_job(run, run.rows())
    if recorded.breakdown:
        _make_first_layers_lighter(recorded.breakdown.stages[0].layers, draw.uniform(0.3, 1))
    vary = draw.choice([_SIZES, _SIZES - {Choice.PIPELINE_SIZE} | {Choice.RECOMPUTATION}])
    if layers == 4 or (stack == "0.12" and layers < 8):
        vary = _SIZES | _SWITCHES | {Choice.RECOMPUTATION}
    return Planner(recorded), vary


def _make_first_layers_lighter(costs, factor):
    """As dense layers before MoE layers are."""
    for index, cost in enumerate(costs):
        if cost.layer == 1:
            costs[index] = replace(
                cost,
                forward_ms=cost.forward_ms * factor,
                backward_ms=cost.backward_ms * factor,
                parameters=int(cost.parameters * factor),
            )


def best_of_all(planner, vary):
    """The quickest that the search may advise, or None; and how many the stack accepts."""
    accepted = list(filter(planner.accepts, _every_configuration(planner.job.configuration, vary)))
    timed = []
    for _, same_stages in itertools.groupby(accepted, lambda each: each.stages):
        configurations = list(same_stages)
        try:
            timed += zip(planner.time.step_ms(configurations), configurations)
        except Refusal:
            continue
    now_ms = planner.time.measured_ms
    for step_ms, configuration in sorted(timed, key=lambda each: each[0].value):
        is_faster = step_ms.high < now_ms and step_ms.value <= 0.99 * now_ms
        if configuration != planner.job.configuration and (is_faster or planner.memory.is_short):
            (prediction,) = planner.predict([configuration])
            # A job that is short of memory is not told to interleave.
            if planner.is_safe(prediction) and not (planner.memory.is_short and configuration.chunks > 1):
                return prediction, len(accepted)
    return None, len(accepted)


def _every_configuration(current, vary):
    layers, devices = sum(current.placement.layers), current.stages * current.dp_size
    recomputations = [current.recomputation]
    if Choice.RECOMPUTATION in vary:
        recomputations += [
            Recomputation(RecomputeMethod.SELECTIVE),
            Recomputation(RecomputeMethod.UNIFORM, 1),
        ]
        recomputations += [Recomputation(RecomputeMethod.BLOCK, count) for count in range(1, layers + 1)]
    shardings = (False, True) if Choice.OPTIMIZER_SHARDING in vary else (False,)
    for stages in range(1, devices + 1) if Choice.PIPELINE_SIZE in vary else [current.stages]:
        for placement in _every_placement(layers, stages) if devices % stages == 0 else ():
            default = {Overlap.TRANSFERS} if placement.chunks > 1 else set()
            overlaps = [default]
            if Choice.OVERLAP in vary:
                replicas = [set(), {Overlap.GRADIENTS}, {Overlap.GRADIENTS, Overlap.PARAMETERS}]
                overlaps = [default | each for each in replicas]
            for recomputation, sharded, overlap in itertools.product(recomputations, shardings, overlaps):
                if recomputation.layers <= max(placement.layers):
                    yield replace(
                        current,
                        placement=placement,
                        dp_size=devices // stages,
                        recomputation=recomputation,
                        distributed_optimizer=sharded,
                        overlaps=frozenset(overlap),
                    )


def _every_placement(layers, stages):
    """Only the first and the last position, which have other work, may be without a layer."""
    for positions in range(stages, layers + 3, stages) if stages > 1 else [1]:
        for cuts in itertools.combinations(range(layers + 1), positions - 1):
            counts = tuple(end - start for start, end in zip((0, *cuts), (*cuts, layers)))
            yield Placement(stages, counts)
            if min(counts) < max(counts):
                yield Placement(stages, counts, tuple(max(counts) - count for count in counts))
