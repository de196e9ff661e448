"""What a run leaves open. Each uncertainty is a case of its own, and the cases together give a range.

A case is applied to the recorded configuration and to the new one alike. So what bears on both in
the same way cancels, and the range is that of the difference.
"""

from __future__ import annotations

import enum
from typing import Mapping, Sequence

import numpy as np

from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.sizes import ModelSizes
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import RecomputeMethod


class Uncertainty(enum.Enum):
    #: Factors on times.
    LAYERS = enum.auto()
    OUTPUT_LAYER = enum.auto()
    RECOMPUTATION = enum.auto()
    SELECTIVE_RECOMPUTATION = enum.auto()
    DATA_WAIT = enum.auto()
    TRANSFERS = enum.auto()
    GATHER_WAIT = enum.auto()
    #: Factors that count only with other collectives between replicas, and with another kind of schedule.
    REPLICA_LINK = enum.auto()
    GAPS = enum.auto()
    #: A pass's fixed cost beyond what was seen, in forwards of a layer.
    PASS_COST = enum.auto()
    #: The share that counts of what a stage takes beyond its parts.
    STAGE_EXTRA = enum.auto()
    #: With interleaving that extra lies in the first chunk (-1), in all alike (0) or in the last (1).
    EXTRA_CHUNK = enum.auto()
    #: 1 if that extra belongs to the stage's layers, and moves with them; and if the ends' time does too.
    EXTRA_IN_LAYERS = enum.auto()
    ENDS_IN_LAYERS = enum.auto()
    #: 1 if each stage and each link between stages is as slow as in the slowest replica.
    SLOWEST_REPLICA = enum.auto()
    #: 1 if collectives pass around a ring. 0 if the switches reduce, so that only the bytes count.
    RING = enum.auto()
    #: The share of the gradient sync and the optimizer that does not depend on the parameters.
    FIXED_SYNC = enum.auto()
    #: How full the last bucket of gradients is before the embedding's join it.
    LAST_BUCKET = enum.auto()
    #: The share of a pass that does not depend on the micro-batch size.
    FIXED_IN_MICROBATCH = enum.auto()
    #: The share that a new overlap hides of what it could: between stages and replicas; inside layers.
    OVERLAP = enum.auto()
    LAYER_OVERLAP = enum.auto()
    #: The share of a layer's time in TP or EP communication, where that is hidden or was not measured.
    UNSEEN_COMMUNICATION = enum.auto()


class Cases:
    """The first case takes each uncertainty's first value. Every other value makes one more case."""

    def __init__(self, values: Mapping[Uncertainty, Sequence[float]]) -> None:
        self.count = 1 + sum(len(each) - 1 for each in values.values())
        self._values, first = {}, 1
        for uncertainty, (likeliest, *others) in values.items():
            self._values[uncertainty] = np.full(self.count, likeliest, dtype=float)
            self._values[uncertainty][first : first + len(others)] = others
            first += len(others)

    def __getitem__(self, uncertainty: Uncertainty) -> Array:
        """By case."""
        return self._values[uncertainty]


def cases_of(
    job: RecordedJob, measured: Measured, sizes: ModelSizes, has_layers: bool, fixed_share: float | None
) -> Cases:
    """Each uncertainty has its likeliest value, and then its extremes. These are our own estimates."""
    current, method = job.configuration, job.configuration.recomputation.method
    shows_whole = has_layers and method in (RecomputeMethod.UNIFORM, RecomputeMethod.BLOCK)
    shows_selective = has_layers and method is RecomputeMethod.SELECTIVE
    shows_replicas = sizes.copies(current.dp_size)[0] > 1
    # Without a second size, the job may be bound by its work or by its launches.
    fixed = (0.15, 0, 1) if fixed_share is None else fixed_share + np.array([0, -0.02, 0.02])
    # Detail steps are few, so noisy passes leave the layers' share of them uncertain.
    noise = float(np.clip(measured.spread.between_passes / 2, 0.03, 0.2))
    return Cases(
        {
            Uncertainty.LAYERS: (1, 1 - noise, 1 + noise) if has_layers else (1, 0.93 - noise, 1.02 + noise),
            Uncertainty.OUTPUT_LAYER: (1,) if has_layers or current.stages > 1 else (1, 0.3, 3),
            Uncertainty.RECOMPUTATION: (1, 0.97, 1.03) if shows_whole else (1, 0.9, 1.12),
            Uncertainty.SELECTIVE_RECOMPUTATION: (1, 0.9, 1.1) if shows_selective else (1, 0.3, 3),
            Uncertainty.DATA_WAIT: (1, 0),
            Uncertainty.TRANSFERS: (1, 0.2, 5) if measured.transfer_ms is None else (1, 0.8, 1.3),
            Uncertainty.GATHER_WAIT: (1, 0.85, 1.15),
            Uncertainty.REPLICA_LINK: (1, 0.9, 1.25) if shows_replicas else (1, 0.1, 4),
            Uncertainty.GAPS: (1, 0.5, 2),
            Uncertainty.PASS_COST: (0, 0.02 if has_layers else 0.06),
            # Equal layers that are slower on a stage's only replica point to its device.
            Uncertainty.STAGE_EXTRA: (1, 0) if has_layers and measured.replicas == 1 else (1,),
            Uncertainty.EXTRA_CHUNK: (0, -1, 1),
            Uncertainty.EXTRA_IN_LAYERS: (0, 1),
            Uncertainty.ENDS_IN_LAYERS: (0, 1) if sizes.has_unlike_layers and not has_layers else (0,),
            Uncertainty.SLOWEST_REPLICA: (0, 1),
            Uncertainty.RING: (1, 0),
            Uncertainty.FIXED_SYNC: (0, 0.5),
            Uncertainty.LAST_BUCKET: (0.5, 0, 1),
            Uncertainty.FIXED_IN_MICROBATCH: np.clip(fixed, 0, 1).tolist(),
            # On CPUs, communication takes its time from the cores that compute.
            Uncertainty.OVERLAP: (1, 0 if job.run.header.device_kind == "cpu" else 0.25),
            Uncertainty.LAYER_OVERLAP: (0.5, 0, 1),
            Uncertainty.UNSEEN_COMMUNICATION: (0.1, 0, 0.3),
        }
    )


def estimate(by_case: Array, independent_share: float, least_share: float) -> Estimate:
    """Independent effects add as squares, and `least_share` comes on top."""
    value = float(by_case[0])
    # Ratios keep the low end above zero.
    effects = np.log(by_case / value)
    below, above = (
        least_share + np.hypot(np.linalg.norm(effects[side]), independent_share)
        for side in (effects < 0, effects > 0)
    )
    return Estimate(value, value * float(np.exp(-below)), value * float(np.exp(above)))
