"""The hooks in communication: which way each transfer goes, and the waits that no timer covers."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE, Stopwatch
from mindspeed_perf.schema.spans import (
    DIRECTIONS,
    LAUNCH_ONLY,
    SpanKind,
)
from mindspeed_perf.stacks.step_internals import REQUEST_ORDERS, is_gathering

Function = Callable[..., Any]


class _TimedRequest:
    def __init__(self, request: Any, watch: Stopwatch, direction: int, ordinal: int) -> None:
        self._request = request
        self._watch = watch
        self._direction = direction
        self._ordinal = ordinal

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        span = self._watch.start()
        span.flags, span.detail = self._direction, self._ordinal
        return self._watch.stop_after(span, self._request.wait, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


class TransferTiming:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        #: By direction, the transfers posted in this step. A wait names its transfer by that count.
        self.posted: dict[int, int] = {}
        self._communicating = False
        self._p2p_wait = Stopwatch("p2p-wait", essential=False, kind=SpanKind.P2P_WAIT)
        self._param_wait = Stopwatch("param-gather-wait", essential=False, kind=SpanKind.PARAM_WAIT)
        self._untimed_p2p = Stopwatch("p2p", essential=False, kind=SpanKind.P2P)

    def wrap_communicate(self, original: Function) -> Function:
        @functools.wraps(original)
        def communicate(*args: Any, **kwargs: Any) -> Any:
            if self._communicating or TIMELINE.spans is None:
                return original(*args, **kwargs)
            span, call = TIMELINE.open_span(SpanKind.P2P), original
            if span is None:  # MindSpeed's fused layers transfer outside any timer.
                span = self._untimed_p2p.start()
                call = functools.partial(self._untimed_p2p.stop_after, span, original)
            directions = self._guard.attempt(self._post, kwargs) or 0
            span.flags |= directions
            self._communicating = True
            try:
                result = call(*args, **kwargs)
            finally:
                self._communicating = False
            overlapped = self._guard.attempt(self._time_requests, result, directions)
            if overlapped is None:
                return result
            span.flags |= LAUNCH_ONLY
            return overlapped

        return communicate

    def wrap_param_wait(self, original: Function) -> Function:
        watch = self._param_wait

        @functools.wraps(original)
        def finish_param_sync(owner: Any, *args: Any, **kwargs: Any) -> Any:
            # Every module's forward comes here, and only the first of each bucket has anything to wait for.
            if TIMELINE.spans is None or watch.span or not self._guard.attempt(is_gathering, owner, args):
                return original(owner, *args, **kwargs)
            return watch.stop_after(watch.start(), original, owner, *args, **kwargs)

        return finish_param_sync

    def _post(self, kwargs: dict[str, Any]) -> int:
        directions = 0
        for name, direction in DIRECTIONS.items():
            goes = kwargs.get(name) if name.startswith("recv") else kwargs.get(f"tensor_{name}") is not None
            if goes:
                directions |= direction
                self.posted[direction] = self.posted.get(direction, 0) + 1
        return directions

    def _time_requests(self, result: Any, directions: int) -> Any:
        """The result with its pending requests timed; None if it has none."""
        requests = result[2] if type(result) is tuple and len(result) == 3 else None
        if isinstance(requests, dict) and requests:
            timed: Any = {key: self._timed(item, DIRECTIONS.get(key, 0)) for key, item in requests.items()}
        elif isinstance(requests, list) and requests:
            stage = sys.modules["megatron.core.parallel_state"].get_pipeline_model_parallel_rank()
            order = [direction for direction in REQUEST_ORDERS[stage % 2] if direction & directions]
            order = order if len(order) == len(requests) else [0] * len(requests)
            timed = [self._timed(item, direction) for item, direction in zip(requests, order)]
        else:
            return None
        return result[0], result[1], timed

    def _timed(self, request: Any, direction: int) -> _TimedRequest:
        return _TimedRequest(request, self._p2p_wait, direction, self.posted.get(direction, 0) - 1)
