"""The run directory's format, shared by its writer and its readers. docs/run-format.md describes it."""

from __future__ import annotations

import struct

FORMAT_VERSION = 1
STEPS_SUFFIX = ".steps.jsonl"
SPANS_SUFFIX = ".spans"
HEARTBEAT_SUFFIX = ".heartbeat.json"

#: A span's kind is its place in this tuple. New kinds go at the end.
KINDS = (
    "unrecorded",
    "other",
    "forward",
    "backward",
    "data",
    "batch",
    "loss",
    "p2p",
    "p2p_wait",
    "grad_sync",
    "shared_grad_sync",
    "param_gather",
    "param_wait",
    "optimizer",
    "gc",
    "cleaning",
    "user",
    "evaluate",
    "checkpoint",
)
(
    UNRECORDED,
    OTHER,
    FORWARD,
    BACKWARD,
    DATA,
    BATCH,
    LOSS,
    P2P,
    P2P_WAIT,
    GRAD_SYNC,
    SHARED_GRAD_SYNC,
    PARAM_GATHER,
    PARAM_WAIT,
    OPTIMIZER,
    GC,
    CLEANING,
    USER,
    EVALUATE,
    CHECKPOINT,
) = range(len(KINDS))
COMMUNICATION_KINDS = ("p2p", "p2p_wait", "grad_sync", "shared_grad_sync", "param_gather", "param_wait")

# A span's flags.
SEND_NEXT, RECV_PREV, SEND_PREV, RECV_NEXT, LAUNCH_ONLY, FUSED, UNFINISHED = (1 << bit for bit in range(7))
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


def segment_name(launch: str, segment: int) -> str:
    return f"{launch}.{segment:06d}{SPANS_SUFFIX}"
