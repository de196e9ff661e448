"""Detail spans: the collectives and layers inside a microbatch. docs/run-format.md describes them."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

from mindspeed_perf.schema.spans import SPAN_FIELDS


class DetailKind(enum.IntEnum):
    """The number is what a record stores, and means nothing else. It never changes."""

    COLLECTIVE = 1
    #: The wait for an asynchronous collective, which has the same group and sequence number.
    COLLECTIVE_WAIT = 2
    LAYER_FORWARD = 3
    LAYER_BACKWARD = 4
    LAYER_RECOMPUTE = 5
    EXPERTS = 6


class Group(NamedTuple):
    """A process group. Every member describes it with the same values."""

    #: Such as "tp" or "ep".
    name: str
    #: Its lowest global rank.
    first_rank: int
    size: int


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
