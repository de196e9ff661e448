"""A microbatch calculator for use without Megatron."""

from __future__ import annotations

from mindspeed_perf.stacks.batch_sizes import STEP_SCHEDULE_SINCE, BatchSizes


class BuiltInCalculator:
    """Answers as Megatron's calculators do, where none is installed."""

    def __init__(self, sizes: BatchSizes) -> None:
        if sizes.step_batch_size_schedule is not None:
            raise sizes.error(f"step_batch_size_schedule needs Megatron {STEP_SCHEDULE_SINCE} or later")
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
