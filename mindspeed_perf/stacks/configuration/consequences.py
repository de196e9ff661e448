"""What another configuration means for a job's checkpoint and for its numbers."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap
from mindspeed_perf.stacks.launch_options import LaunchOptions

# Buckets and split matrix products change the order of sums.
_REORDERING = frozenset((Overlap.GRADIENTS, Overlap.TENSOR, Overlap.EXPERT))


class NumbersChange(enum.Enum):
    #: The same bits are expected.
    NONE = "none"
    #: Sums are rounded in another order, or dropout draws other masks.
    ROUNDING = "rounding"
    #: A step has other samples, so the training itself changes.
    TRAINING = "training"


@dataclass(frozen=True)
class Consequences:
    convert_checkpoint: bool
    changes_numbers: NumbersChange
    #: The job's length and learning rate schedule count steps, and a step has another number of samples.
    changes_length: bool = False


def consequences(options: LaunchOptions, current: Configuration, target: Configuration) -> Consequences:
    convert = _needs_conversion(options, current, target)
    if current.global_batch_size != target.global_batch_size:
        return Consequences(convert, NumbersChange.TRAINING, bool(options.count("train_iters")))
    differs = _order_of_work(current) != _order_of_work(target)
    return Consequences(convert, NumbersChange.ROUNDING if differs else NumbersChange.NONE)


def _order_of_work(configuration: Configuration) -> tuple[object, ...]:
    """Each stage draws its dropout masks from its own seed, in the order of its forwards."""
    return (
        *(configuration.placement, configuration.microbatch_group, configuration.overlaps & _REORDERING),
        *(configuration.dp_size, configuration.micro_batch_size, configuration.distributed_optimizer),
    )


def _needs_conversion(options: LaunchOptions, current: Configuration, target: Configuration) -> bool:
    if current.distributed_optimizer != target.distributed_optimizer:
        return True
    # Where this switch exists and is off, a distributed checkpoint holds the optimizer's state by bucket.
    by_bucket = (
        current.distributed_optimizer
        and options.arguments.get("dist_ckpt_optim_fully_reshardable") is False
        and not options.checkpoint_is_tied_to_split
    )
    if current.placement == target.placement:
        return by_bucket and Overlap.GRADIENTS in current.overlaps ^ target.overlaps
    renumbers = any(current.placement.empty_layers + target.placement.empty_layers)
    return by_bucket or renumbers or options.checkpoint_is_tied_to_split
