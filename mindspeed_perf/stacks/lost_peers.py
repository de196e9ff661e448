"""The errors with which torch's backends say that another rank has gone or does not answer."""

from __future__ import annotations

import re

_LOST_PEER = re.compile(
    # gloo
    r"Connection (closed|reset) by peer|Timed out waiting \d+ms for (send|recv) operation"
    r"|Application timeout caused pair closure|failed to pass monitoredBarrier"
    r"|gloo.*(Broken pipe|Socket closed)"
    # NCCL
    r"|ncclRemoteError|remote process exited|Watchdog caught collective operation timeout"
    # The c10d store, which dies with rank 0.
    r"|Failed to recv, got 0 bytes|store->get\(.*got error"
    # HCCL: a wait for a peer timed out, or no connection came about.
    r"|\bEI000[26]\b"
)
_NETWORK_CLASSES = ("DistNetworkError", "DistStoreError")


def is_lost_peer(error: BaseException) -> bool:
    """A loader that loses its server raises an OSError with the same words, and that is the rank's own."""
    if not isinstance(error, RuntimeError) or "DataLoader worker" in (text := _text_of(error)):
        return False
    return type(error).__name__ in _NETWORK_CLASSES or bool(_LOST_PEER.search(text))


def _text_of(error: BaseException) -> str:
    return " ".join(part for part in error.args if isinstance(part, str))
