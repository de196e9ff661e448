"""Knows whether any thread may be capturing a graph. A query from another thread would ruin the capture.

torch can only say so for the calling thread's own stream, so its graph classes are hooked.
"""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

Function = Callable[..., Any]
_LONGEST_WAIT_S = 5.0


class Captures:
    def __init__(self) -> None:
        #: The ids of the graphs whose capture has begun and not ended.
        self.open: set[int] = set()
        self.has_begun_any = False
        #: Held from a look at `open` to the end of the call that it allowed.
        self.lock = threading.Lock()

    def wrap_begin(self, original: Function) -> Function:
        @functools.wraps(original)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self.open.add(id(graph))
            self.has_begun_any = True
            # Lets a query that is under way finish first.
            if self.lock.acquire(timeout=_LONGEST_WAIT_S):
                self.lock.release()
            return original(graph, *args, **kwargs)

        return capture_begin

    def wrap_end(self, original: Function) -> Function:
        @functools.wraps(original)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(graph, *args, **kwargs)
            finally:
                self.open.discard(id(graph))

        return capture_end
