"""What a run leaves open. Each doubt is a case of its own, and the cases together give a range.

A case is applied to the recorded configuration and to the new one alike. So a doubt that bears on both in
the same way cancels, and the range is that of the difference.
"""

from __future__ import annotations

import enum
from typing import Mapping, Sequence

import numpy as np

from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.sources.rank_log import Array


class Doubt(enum.Enum):
    #: Factors on times.
    LAYERS = enum.auto()
    OUTPUT_LAYER = enum.auto()
    RECOMPUTATION = enum.auto()
    SELECTIVE_RECOMPUTATION = enum.auto()
    DATA_WAIT = enum.auto()
    TRANSFERS = enum.auto()
    REPLICA_LINK = enum.auto()
    #: A pass's fixed cost beyond what was seen, in forwards of a layer.
    PASS_COST = enum.auto()
    #: The share that counts of what a stage takes beyond its parts.
    STAGE_EXTRA = enum.auto()
    #: 1 if that extra belongs to the stage's layers, and moves with them.
    EXTRA_IN_LAYERS = enum.auto()
    #: 1 if each stage is as slow as its slowest replica.
    SLOWEST_REPLICA = enum.auto()
    #: 1 if collectives pass around a ring, 0 if their time does not depend on the number of replicas.
    RING = enum.auto()
    #: The share of the gradient sync and the optimizer that does not depend on the parameters.
    FIXED_SYNC = enum.auto()
    #: The share of a pass that does not depend on the micro-batch size.
    FIXED_IN_MICROBATCH = enum.auto()
    #: The share that a new overlap hides of what it could: between stages and replicas; inside layers.
    OVERLAP = enum.auto()
    LAYER_OVERLAP = enum.auto()
    #: The share of a layer's time that an overlap may be hiding now.
    UNSEEN_COMMUNICATION = enum.auto()


class Cases:
    """The first case takes each doubt's first value. Every other value makes one more case."""

    def __init__(self, values: Mapping[Doubt, Sequence[float]]) -> None:
        self.count = 1 + sum(len(each) - 1 for each in values.values())
        self._values, first = {}, 1
        for doubt, (likeliest, *others) in values.items():
            self._values[doubt] = np.full(self.count, likeliest, dtype=float)
            self._values[doubt][first : first + len(others)] = others
            first += len(others)

    def __getitem__(self, doubt: Doubt) -> Array:
        """By case."""
        return self._values[doubt]


def estimate(by_case: Array, margin: float) -> Estimate:
    """The doubts are independent, so their effects on each side add as squares."""
    value = float(by_case[0])
    # Ratios keep the low end above zero.
    effects = np.log(by_case / value)
    below, above = (
        np.hypot(np.linalg.norm(effects[side]), margin / value) for side in (effects < 0, effects > 0)
    )
    return Estimate(value, value * float(np.exp(-below)), value * float(np.exp(above)))
