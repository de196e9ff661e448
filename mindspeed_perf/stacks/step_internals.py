"""How batches, forwards, transfers and parameter gathers look inside a step, in any release."""

from __future__ import annotations

import math
from typing import Any, Mapping

from mindspeed_perf.schema.spans import RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV

_TOKEN_KEYS = ("tokens", "input_ids", "labels")
#: This loader also moves samples between ranks, and waiting for a slow peer there is no wait for data.
HYBRID_CP_WRAPPER = "HybridCPDataLoaderWrapper"
#: With either, a call of `forward_step` also carries another microbatch's backward.
FUSING_KEYWORDS = ("extra_block_kwargs", "return_schedule_plan")
#: Through 0.9 a transfer's requests come as a list, in an order that depends on the stage's parity.
REQUEST_ORDERS = (
    (SEND_NEXT, RECV_PREV, SEND_PREV, RECV_NEXT),
    (RECV_PREV, SEND_NEXT, RECV_NEXT, SEND_PREV),
)


def tokens_in(batch: Mapping[str, Any]) -> int | None:
    for key in _TOKEN_KEYS:
        shape = getattr(batch.get(key), "shape", None)
        if shape is not None:
            return int(math.prod(shape))
    shape = getattr(batch.get("text"), "shape", None)  # Old releases: inputs and labels in one.
    return int(math.prod(shape[:-1]) * (shape[-1] - 1)) if shape and shape[-1] else None


def is_gathering(owner: Any, args: tuple[Any, ...]) -> bool:
    if hasattr(owner, "param_gather_handle"):
        return owner.param_gather_handle is not None or not owner.param_gather_dispatched
    return bool(args) and owner.all_gather_handles[args[0]] is not None
