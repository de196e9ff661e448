"""Carries a value from rank 0 to the other ranks through the job's key-value store, with no collective."""

from __future__ import annotations

import threading
import time
from typing import Any

from mindspeed_perf.runtime.notices import initialized_distributed

_FIRST_POLL_S, _LONGEST_POLL_S = 0.02, 2.0


def default_store() -> Any:
    distributed = initialized_distributed()
    return distributed and distributed.distributed_c10d._get_default_store()


def from_rank_0(
    store: Any, topic: str, rank: int, proposal: str, timeout_s: float, give_up: threading.Event
) -> str | None:
    """Rank 0's proposal, or None if it does not arrive in time. It blocks, so call it on a thread."""
    deadline_s, pause_s = time.monotonic() + timeout_s, _FIRST_POLL_S
    try:
        # The store can outlive an elastic restart, so each round has keys of its own.
        round_number = store.add(f"mindspeed_perf/{topic}/rounds/{rank}", 1)
        key = f"mindspeed_perf/{topic}/{round_number}"
        if rank == 0:
            store.set(key, proposal)
            store.add(key + "/ready", 1)
            return proposal
        # Polled, because a blocking get would lock the job's own threads out of the store.
        while not store.add(key + "/ready", 0):
            if time.monotonic() >= deadline_s or give_up.wait(pause_s):
                return None
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)
        return str(store.get(key).decode())
    except (RuntimeError, OSError):
        return None  # The store has gone, as it does when rank 0 dies.
