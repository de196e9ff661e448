"""Detail spans: the collectives and layers inside a microbatch. docs/run-format.md describes them."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

from mindspeed_perf.schema.spans import SPAN_FIELDS

DETAIL_EVERY_VARIABLE = "MINDSPEED_PERF_DETAIL_EVERY"
#: Not a round number, or it would fall on the steps that log and save.
DEFAULT_DETAIL_EVERY = 101


class DetailKind(enum.IntEnum):
    """The number is what a record stores, and means nothing else. It never changes."""

    COLLECTIVE = 1
    #: The wait for an asynchronous collective, which has the same group and sequence number.
    COLLECTIVE_WAIT = 2
    LAYER_FORWARD = 3
    LAYER_BACKWARD = 4
    LAYER_RECOMPUTE = 5
    EXPERTS = 6


class ModelPart(str, enum.Enum):
    """The value is the name of a layer's detail spans."""

    EMBEDDING = "embedding"
    ATTENTION = "attention"
    MLP = "mlp"
    MOE = "moe"
    MTP = "mtp"
    #: With the loss.
    OUTPUT_LAYER = "output_layer"


AXES = ("tp", "cp", "ep", "dp")
#: A step's `not_measured` has these keys and the axes. Its values are an argument's name, or a reason below.
LAYERS, EXPERTS = "layers", "experts"
#: Work went past our hooks, as it does in compiled code.
BYPASSED = "bypassed"
#: The step had more collectives than we keep.
TOO_MANY = "too_many"


class Group(NamedTuple):
    """A process group. Every member describes it with the same values."""

    #: Its axis, and after an underscore what tells it from the axis's main group, as in "dp_experts".
    name: str
    #: Its lowest global rank.
    first_rank: int
    size: int

    @property
    def axis(self) -> str:
        return self.name.partition("_")[0]


DETAIL_FIELDS = (
    *(field for field in SPAN_FIELDS if field[0] != "detail"),
    ("span", "i"),
    ("parent", "i"),
    ("group", "h"),
    ("layer", "h"),
    ("sequence", "q"),
    ("bytes", "q"),
    ("tokens", "q"),
    ("parameters", "q"),
)
DETAIL = struct.Struct("<" + "".join(code for _, code in DETAIL_FIELDS))
