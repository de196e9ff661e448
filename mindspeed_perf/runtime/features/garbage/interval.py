"""How `auto` chooses the steps between collections, and how the ranks agree on that."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from typing import Any

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.features.garbage.collector import Collection
from mindspeed_perf.runtime.store import default_store, from_rank_0

#: Where `auto` starts. Its choices are multiples, so a rank that misses one still collects with the others.
SHORTEST_AUTO_INTERVAL = 8
_LONGEST_AUTO_INTERVAL = 1024
_AFFORDABLE_SHARE_OF_TIME = 0.002
_MOST_GARBAGE_OBJECTS = 2_000_000
_FEWEST_MEASURED_STEPS = 4
_AGREEMENT_TIMEOUT_S = 1000.0
_EXIT_WAIT_S = 1.0


def choose_interval(collections: list[Collection], steps: int, step_ms: float) -> int:
    """The shortest power of two at which collecting is cheap, unless garbage would pile up sooner."""
    cost_ms = sum(one.elapsed_ms for one in collections) / len(collections)
    # Half the allowance, since other ranks may make more garbage than this one.
    room_used_per_step = (
        max(
            sum(one.objects for one in collections) / _MOST_GARBAGE_OBJECTS,
            sum(one.allowance_freed for one in collections) * 2,
        )
        / steps
    )
    interval = SHORTEST_AUTO_INTERVAL
    while (
        interval < _LONGEST_AUTO_INTERVAL
        and cost_ms > _AFFORDABLE_SHARE_OF_TIME * interval * step_ms
        and 2 * interval * room_used_per_step <= 1
    ):
        interval *= 2
    return interval


class Agreement:
    """Carries rank 0's interval to the others, on a thread so that no step waits."""

    def __init__(self, store: Any, rank: int, step: int, proposal: int) -> None:
        #: While it is None, the first interval holds, which includes every step at which the others collect.
        self.interval: int | None = None
        self._give_up = threading.Event()
        self.thread = threading.Thread(
            target=self._exchange, args=(store, rank, step, proposal), name="mindspeed_perf-gc", daemon=True
        )
        self.thread.start()
        atexit.register(self._at_exit)

    def give_up(self) -> None:
        self._give_up.set()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        # A thread that is inside the store when the interpreter ends can abort the process.
        self._give_up.set()
        self.thread.join(_EXIT_WAIT_S)

    def _exchange(self, store: Any, rank: int, step: int, proposal: int) -> None:
        agreed = from_rank_0(store, f"gc/{step}", rank, str(proposal), _AGREEMENT_TIMEOUT_S, self._give_up)
        self.interval = None if agreed is None else int(agreed)


class AutoInterval:
    """Measures a few steps at the shortest interval, then moves to the one that rank 0 chooses."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self._began_s = time.perf_counter()
        earliest = first_step + _FEWEST_MEASURED_STEPS
        self._choosing_step = earliest + -earliest % SHORTEST_AUTO_INTERVAL
        self._measured: list[Collection] | None = []
        self._own_choice: int | None = None
        self.agreement: Agreement | None = None

    def at(self, step: int) -> int:
        # A whole interval later, so that the news has reached every rank by then.
        if step <= self._choosing_step + SHORTEST_AUTO_INTERVAL:
            return SHORTEST_AUTO_INTERVAL
        chosen = self.agreement.interval if self.agreement else self._own_choice
        return chosen or SHORTEST_AUTO_INTERVAL

    def note(self, step: int, collection: Collection) -> None:
        if self._measured is None:
            return
        self._measured.append(collection)
        if step < self._choosing_step:
            return
        measured, self._measured = self._measured, None
        steps = step - self._first_step
        proposal = choose_interval(measured, steps, (time.perf_counter() - self._began_s) * 1e3 / steps)
        store = default_store()
        if store is not None and sys.modules["torch.distributed"].get_world_size() > 1:
            self.agreement = Agreement(store, notices.rank(), self._choosing_step, proposal)
        elif store is not None or os.environ.get("WORLD_SIZE", "1") == "1":
            self._own_choice = proposal

    def close(self) -> None:
        if self.agreement is not None:
            self.agreement.give_up()
