"""Predicts pipeline against data parallelism on real GPUs, from one published step time to another.

    python benchmarks/plan_hardware.py vtrain-multi-node.csv

The file is `data/ground_truth_multi.csv` of VIA-Research/vTrain: Megatron-DeepSpeed on 64 to 512 A100s.
A row has only a step time, where a run directory has passes, transfers and syncs. So this tests the
generated schedule, with assumptions in place of those measurements. None of them is fitted to the rows:

- 1F1B and full recomputation, so a layer's backward takes three forwards and the output layer's two.
- Time follows the count of operations. Its one factor is solved from the pair's first row.
- GPT-2's vocabulary, tied to the output layer; 16-bit activations and gradients.
- Every message leaves its host, whose eight GPUs share four links of 200 Gbit/s.
- Gradients pass around a ring after the last backward. TP ranks each send their part of an activation.
- Adam reads and writes 30 bytes for a parameter, at 1.5 TB/s.
"""

from __future__ import annotations

import argparse
import csv
import itertools
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

from mindspeed_perf.analysis.simulation.generated import StepCosts, generated_step
from mindspeed_perf.analysis.simulation.schedules import schedule_for

VOCABULARY = 50_257
LINK_BYTES_PER_MS = 4 * 200e9 / 8 / 8 / 1e3
OPTIMIZER_MS_PER_PARAMETER = 30 / 1.5e9


class Row(NamedTuple):
    devices: int
    global_batch: int
    micro_batch: int
    hidden: int
    layers: int
    sequence: int
    tp: int
    dp: int
    stages: int
    step_ms: float

    @property
    def microbatches(self) -> int:
        return self.global_batch // (self.dp * self.micro_batch)


COLUMNS = (
    *("# GPUs", "global batch", "micro batch", "hidden size", "# layers", "sequence length"),
    *("tensor parallelism", "data parallelism", "pipeline parallelism"),
)


def read_pairs(path: Path) -> list[tuple[Row, Row]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            Row(*(int(line[name]) for name in COLUMNS), float(line["iteration time (ms)"]))
            for line in csv.DictReader(file)
        ]
    return [
        (known, other)
        for known, other in itertools.permutations(rows, 2)
        if known.stages != other.stages
        and known._replace(dp=other.dp, stages=other.stages, step_ms=other.step_ms) == other
    ]


def modelled_ms(row: Row, layer_ms: np.ndarray, has_links: bool) -> np.ndarray:
    """For each of those times of one layer's forward."""
    layers = np.full((row.stages, 1), row.layers / row.stages)
    output = np.zeros_like(layers)
    output[-1] = VOCABULARY / (12 * row.hidden + row.sequence)
    embedding = VOCABULARY * row.hidden / row.tp
    parameters = layers * 12 * row.hidden**2 / row.tp
    parameters[[0, -1]] += embedding
    value_ms = np.full(len(layer_ms), 2 / LINK_BYTES_PER_MS * has_links)
    nothing = np.zeros((row.stages, len(layer_ms)))
    costs = StepCosts(
        forward=(layers + output) * layer_ms,
        backward=(3 * layers + 2 * output) * layer_ms,
        parameter_wait=nothing,
        transfer=nothing + row.micro_batch * row.sequence * row.hidden / row.tp * value_ms,
        lead_in=nothing,
        gradient_sync=parameters * 2 * (row.dp - 1) / row.dp * value_ms,
        embedding_sync=nothing[:1] + embedding * (row.stages > 1) * value_ms,
        optimizer=nothing[:1] + parameters.max() * OPTIMIZER_MS_PER_PARAMETER,
    )
    return generated_step(schedule_for(row.stages, 1), row.microbatches, False).step_ms(
        costs, row.microbatches
    )


def by_schedule(known: Row, other: Row, has_links: bool = True) -> float:
    longest_ms = known.step_ms / (known.microbatches * 4 * known.layers / known.stages)
    tried_ms = np.linspace(0, longest_ms, 200)
    layer_ms = np.interp([known.step_ms], modelled_ms(known, tried_ms, has_links), tried_ms)
    return float(modelled_ms(other, layer_ms, has_links)[0])


def by_formula(known: Row, other: Row) -> float:
    before, after = ((row.microbatches + row.stages - 1) / row.stages for row in (known, other))
    return known.step_ms * after / before


METHODS: dict[str, Callable[[Row, Row], float]] = {
    "The schedule model": by_schedule,
    "The same with free links": lambda known, other: by_schedule(known, other, has_links=False),
    "(microbatches + PP - 1) / PP": by_formula,
    "Nothing changes": lambda known, other: known.step_ms,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", type=Path)
    pairs = read_pairs(parser.parse_args().path)
    print(f"{len(pairs)} ordered pairs. Errors at the median and the 90th percentile:")
    for name, predict in METHODS.items():
        errors = [abs(predict(known, other) / other.step_ms - 1) for known, other in pairs]
        print(f"{name:30} {np.median(errors):6.1%} {np.percentile(errors, 90):6.1%}")


if __name__ == "__main__":
    main()
