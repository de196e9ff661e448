"""Megatron's arguments that decide the number of microbatches, and its rule for a ramp-up."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, Sequence

from mindspeed_perf.schema.errors import UserError

#: The release that replaced the ramp-up with a step schedule.
STEP_SCHEDULE_SINCE = "0.18"


class BatchSizeError(UserError, AssertionError):
    """Also an AssertionError, which is what code written for Megatron expects."""


class BatchSizes(NamedTuple):
    """The fields have the names of Megatron's arguments."""

    global_batch_size: int
    micro_batch_size: int
    data_parallel_size: int
    rampup_batch_size: Sequence[Any] | None = None
    decrease_batch_size_if_needed: bool = False
    step_batch_size_schedule: str | None = None
    seq_length: int | None = None
    rank: int = 0

    @classmethod
    def of(cls, args: Any, default_rank: int = 0) -> BatchSizes:
        given: dict[str, Any] = {name: getattr(args, name, None) for name in cls._fields}
        required = cls._fields[1 if given["step_batch_size_schedule"] else 0 : 3]
        for name in required:
            if not hasattr(given[name], "__index__") or given[name] < 1:
                shown = ", ".join(f"{size}={given[size]!r}" for size in cls._fields[:3])
                raise BatchSizeError(f"args.{name} must be a whole number of at least 1; got {shown}")
            given[name] = operator.index(given[name])
        # From 0.19, ranks that shard weights also take their own samples.
        given["data_parallel_size"] = getattr(args, "batch_parallel_size", None) or (
            given["data_parallel_size"]
            * (getattr(args, "gtp_weight_remat_size", None) or 1)
            // (getattr(args, "gtp_remat_num_sequence_shards", None) or 1)
        )
        given["decrease_batch_size_if_needed"] = bool(given["decrease_batch_size_if_needed"])
        if given["rank"] is None:
            given["rank"] = default_rank
        return cls(**given)

    def rampup_steps(self) -> list[tuple[int, int]]:
        """The ramp as (consumed samples, batch size) pairs; empty if there is none or it is malformed."""
        try:
            start, increment, samples = (int(value) for value in self.rampup_batch_size or ())
        except ValueError:
            return []
        span = self.global_batch_size - start
        if start < 1 or increment < 1 or samples < 0 or span < 0 or span % increment:
            return []
        if span == 0 or samples == 0:
            return [(0, self.global_batch_size)]
        samples_per_step = samples / (span // increment)
        steps = {}
        for step in range(span // increment + 1):
            # Megatron divides floats, so a threshold can lie one sample from the exact one.
            threshold = max(0, math.ceil(step * samples_per_step) - 1)
            while threshold <= samples and int(threshold / samples_per_step) < step:
                threshold += 1
            steps[threshold] = start + step * increment
        return list(steps.items())

    def error(self, cause: object) -> BatchSizeError:
        ramp = f", ramp-up {list(self.rampup_batch_size)}" if self.rampup_batch_size else ""
        return BatchSizeError(
            f"cannot form microbatches from global batch size {self.global_batch_size}, micro batch size "
            f"{self.micro_batch_size} and data parallel size {self.data_parallel_size}{ramp}: {cause}"
        )
