"""The operation types of the public trace format."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV, SpanKind

CLIP, EMBEDDING, GATHER = "optimizer-clip-main-grad", "embedding-grads-all-reduce", "params-all-gather"
#: The span kind and flags of each optype. Any other is of the kind `other`.
OPTYPES = {
    "forward-compute": (SpanKind.FORWARD, 0),
    "backward-compute": (SpanKind.BACKWARD, 0),
    "forward-send": (SpanKind.P2P, SEND_NEXT),
    "forward-recv": (SpanKind.P2P, RECV_PREV),
    "backward-send": (SpanKind.P2P, SEND_PREV),
    "backward-recv": (SpanKind.P2P, RECV_NEXT),
    "grads-reduce-scatter": (SpanKind.GRAD_SYNC, 0),
    "grads-all-reduce": (SpanKind.GRAD_SYNC, 0),
    "separate-grads-all-reduce": (SpanKind.GRAD_SYNC, 0),
    "all-grads-sync": (SpanKind.GRAD_SYNC, 0),
    "layernorm-grads-all-reduce": (SpanKind.SHARED_GRAD_SYNC, 0),
    "embedding-grads-all-reduce": (SpanKind.SHARED_GRAD_SYNC, 0),
    "params-all-gather": (SpanKind.PARAM_GATHER, 0),
    "optimizer-clip-main-grad": (SpanKind.OPTIMIZER, 0),
    "optimizer": (SpanKind.OPTIMIZER, 0),
    "gc": (SpanKind.GC, 0),
}
#: For each transfer, the kind of compute that it serves, and which way in the model its peer lies.
TRANSFERS = {
    "forward-send": (SpanKind.FORWARD, 1),
    "forward-recv": (SpanKind.FORWARD, -1),
    "backward-send": (SpanKind.BACKWARD, -1),
    "backward-recv": (SpanKind.BACKWARD, 1),
}


def has_peer(transfer: str, place: Rank, chunk: Array, chunks: int) -> Array:
    """False for the chunks at which the model ends in that transfer's direction."""
    peer = chunk.astype(int) * place.stages + place.stage + TRANSFERS[transfer][1]
    return np.asarray((peer >= 0) & (peer < chunks * place.stages))


def kinds_and_flags(table: TraceTable) -> tuple[Array, Array]:
    """By the table's code for each optype."""
    pairs = np.array([OPTYPES.get(name, (SpanKind.OTHER, 0)) for name in table.optypes])
    return pairs[:, 0], pairs[:, 1]
