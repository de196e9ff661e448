"""The settings that decide the number of microbatches, and a calculator for use without Megatron."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, Sequence

from mindspeed_perf.runtime import notices
from mindspeed_perf.schema.errors import UserError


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
    def of(cls, args: Any) -> BatchSizes:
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
            given["rank"] = notices.rank()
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


class BuiltInCalculator:
    """Answers as Megatron's calculators do, where none is installed."""

    def __init__(self, sizes: BatchSizes) -> None:
        if sizes.step_batch_size_schedule is not None:
            raise sizes.error("step_batch_size_schedule needs Megatron 0.18 or later")
        self._sizes = sizes
        ramps = sizes.rampup_batch_size is not None
        self.schedule = sizes.rampup_steps() if ramps else [(0, sizes.global_batch_size)]
        if not self.schedule:
            raise sizes.error(
                "a ramp-up is a start size, an increment that leads to the global size, and samples"
            )
        self.update(0, consistency_check=not ramps)

    def get(self) -> int:
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        return self.current_global_batch_size

    def update(self, consumed_samples: int, consistency_check: bool = True) -> None:
        sizes = self._sizes
        batch_size = [size for samples, size in self.schedule if samples <= max(0, consumed_samples)][-1]
        count, rest = divmod(batch_size, sizes.micro_batch_size * sizes.data_parallel_size)
        if consistency_check and (count == 0 or (rest and not sizes.decrease_batch_size_if_needed)):
            raise sizes.error(f"{batch_size} is not divisible by micro batch size times data parallel size")
        self.current_global_batch_size = batch_size
        self.num_micro_batches = count
