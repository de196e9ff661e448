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


def consequences(options: LaunchOptions, current: Configuration, target: Configuration) -> Consequences:
    moves_layers = current.placement != target.placement
    reshards = current.distributed_optimizer != target.distributed_optimizer
    convert = reshards or (moves_layers and options.checkpoint_is_tied_to_split)
    if current.global_batch_size != target.global_batch_size:
        return Consequences(convert, NumbersChange.TRAINING)
    regroups = (current.dp_size, current.micro_batch_size) != (target.dp_size, target.micro_batch_size)
    reorders = bool((current.overlaps ^ target.overlaps) & _REORDERING)
    differs = moves_layers or reshards or regroups or reorders
    return Consequences(convert, NumbersChange.ROUNDING if differs else NumbersChange.NONE)
