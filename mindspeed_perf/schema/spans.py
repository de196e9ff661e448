"""A span's kinds, flags and record. docs/run-format.md describes them."""

from __future__ import annotations

import enum
import struct


class Trait(enum.Flag):
    NONE = 0
    #: A microbatch's forward or backward.
    COMPUTE = enum.auto()
    COMMUNICATION = enum.auto()
    #: The device's time is counted once: where such spans nest, the inner one is taken out of the outer.
    EXCLUSIVE = enum.auto()
    #: Timed on the host's clock alone.
    HOST_ONLY = enum.auto()
    #: An evaluation or a checkpoint, which is no part of the step's time.
    PHASE = enum.auto()


_COMPUTE = Trait.COMPUTE | Trait.EXCLUSIVE
_COMMUNICATION = Trait.COMMUNICATION | Trait.EXCLUSIVE


class SpanKind(enum.IntEnum):
    """The number is what a span's record stores, and means nothing else. It never changes."""

    traits: Trait

    def __new__(cls, number: int, traits: Trait = Trait.NONE) -> SpanKind:
        kind = int.__new__(cls, number)
        kind._value_, kind.traits = number, traits
        return kind

    UNRECORDED = 0
    OTHER = 1
    FORWARD = 2, _COMPUTE
    BACKWARD = 3, _COMPUTE
    DATA = 4, Trait.EXCLUSIVE
    BATCH = 5, Trait.HOST_ONLY
    LOSS = 6
    P2P = 7, _COMMUNICATION
    P2P_WAIT = 8, _COMMUNICATION
    GRAD_SYNC = 9, _COMMUNICATION
    SHARED_GRAD_SYNC = 10, _COMMUNICATION
    PARAM_GATHER = 11, _COMMUNICATION
    PARAM_WAIT = 12, _COMMUNICATION
    OPTIMIZER = 13, Trait.EXCLUSIVE
    GC = 14, Trait.HOST_ONLY
    CLEANING = 15, Trait.HOST_ONLY
    USER = 16
    EVALUATE = 17, Trait.PHASE
    CHECKPOINT = 18, Trait.PHASE

    @property
    def key(self) -> str:
        """Its name in the step file and the heartbeat."""
        return self.name.lower()

    @classmethod
    def having(cls, trait: Trait) -> tuple[SpanKind, ...]:
        return tuple(kind for kind in cls if trait in kind.traits)


#: By stored number. A reader treats a number that it does not know as OTHER.
KIND_KEYS: dict[int, str] = {kind: kind.key for kind in SpanKind}
COMMUNICATION_KEYS = tuple(kind.key for kind in SpanKind.having(Trait.COMMUNICATION))

# A span's flags. Plain integers, since the timers set them for every transfer and an enum would be slow.
SEND_NEXT, RECV_PREV, SEND_PREV, RECV_NEXT, LAUNCH_ONLY, FUSED, UNFINISHED = (1 << bit for bit in range(7))
#: On a forward or backward: it has detail spans. On a detail span: it stands for those of other passes too.
SAMPLED = 1 << 7
DIRECTIONS = {"send_next": SEND_NEXT, "recv_prev": RECV_PREV, "send_prev": SEND_PREV, "recv_next": RECV_NEXT}

SPAN_FIELDS = (
    ("step", "I"),
    ("name", "H"),
    ("kind", "B"),
    ("chunk", "b"),
    ("flags", "H"),
    ("microbatch", "h"),
    ("host_start_ms", "f"),
    ("host_ms", "f"),
    ("device_start_ms", "f"),
    ("device_ms", "f"),
    ("detail", "i"),
)
SPAN = struct.Struct("<" + "".join(code for _, code in SPAN_FIELDS))
