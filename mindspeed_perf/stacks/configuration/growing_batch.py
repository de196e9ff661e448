"""The global batch sizes of a job with a ramp-up or a schedule."""

from __future__ import annotations

import re

from mindspeed_perf.stacks.batch_sizes import BatchSizes
from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration.choices import Configuration
from mindspeed_perf.stacks.launch_options import LaunchOptions

SCHEDULE, RAMP = "step_batch_size_schedule", "rampup_batch_size"
_MOST_RAMP_STEPS = 4096


def has_ramp_or_schedule(options: LaunchOptions) -> bool:
    return any(map(options.arguments.get, (SCHEDULE, RAMP)))


def batch_size_varies(options: LaunchOptions) -> bool:
    return has_ramp_or_schedule(options) or bool(options.arguments.get("decrease_batch_size_if_needed"))


def scheduled_sizes(options: LaunchOptions) -> list[int]:
    return [int(size) for size in re.findall(r":\s*(\d{1,9})\b", str(options.arguments.get(SCHEDULE)))]


def ramp_sizes(options: LaunchOptions, final: int) -> list[int]:
    """Empty if its steps do not lead to that size."""
    ramp = options.arguments.get(RAMP)
    if not isinstance(ramp, (list, tuple)) or not all(str(entry).isdecimal() for entry in ramp):
        return []
    if len(ramp) != 3 or final > _MOST_RAMP_STEPS * int(ramp[1]):
        return []
    return [size for _, size in BatchSizes(final, 1, 1, ramp).rampup_steps()]


def full_batch_size(options: LaunchOptions, running: Configuration) -> int:
    """The largest that the job will run."""
    sizes = scheduled_sizes(options)
    if options.arguments.get(RAMP):
        sizes.append(options.count(known.GLOBAL_BATCH) or 0)
    together = running.dp_size * running.micro_batch_size
    return max([running.global_batch_size, *sizes]) // together * together
