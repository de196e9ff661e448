"""The seam in communication: which way each transfer goes, and the waits that no timer covers."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from mindspeed_perf import run_format as rf
from mindspeed_perf.features import RECORDING
from mindspeed_perf.timing.stopwatch import TIMELINE, Stopwatch

Function = Callable[..., Any]
_P2P_WAIT = Stopwatch("p2p-wait", essential=False, kind=rf.P2P_WAIT)
_PARAM_WAIT = Stopwatch("param-gather-wait", essential=False, kind=rf.PARAM_WAIT)
_UNTIMED_P2P = Stopwatch("p2p", essential=False, kind=rf.P2P)
# Through 0.9 the requests come as a list, in an order that depends on the stage's parity.
_REQUEST_ORDERS = (
    (rf.SEND_NEXT, rf.RECV_PREV, rf.SEND_PREV, rf.RECV_NEXT),
    (rf.RECV_PREV, rf.SEND_NEXT, rf.RECV_NEXT, rf.SEND_PREV),
)
#: By direction, the transfers posted in this step. A wait names its transfer by that count.
posted: dict[int, int] = {}
_communicating = False


class _TimedRequest:
    def __init__(self, request: Any, direction: int) -> None:
        self._request = request
        self._direction = direction
        self._ordinal = posted.get(direction, 0) - 1

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        span = _P2P_WAIT.start()
        span.flags, span.detail = self._direction, self._ordinal
        return _P2P_WAIT.stop_after(span, self._request.wait, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def wrap_communicate(original: Function) -> Function:
    @functools.wraps(original)
    def communicate(*args: Any, **kwargs: Any) -> Any:
        global _communicating
        if _communicating or TIMELINE.spans is None:
            return original(*args, **kwargs)
        span = TIMELINE.open_span(rf.P2P)
        # MindSpeed's fused layers transfer outside any timer.
        own = span is None
        span = _UNTIMED_P2P.start() if span is None else span
        directions = RECORDING.attempt(_post, kwargs) or 0
        span.flags |= directions
        _communicating = True
        try:
            if own:
                result = _UNTIMED_P2P.stop_after(span, original, *args, **kwargs)
            else:
                result = original(*args, **kwargs)
        finally:
            _communicating = False
        overlapped = RECORDING.attempt(_time_requests, result, directions)
        if overlapped is None:
            return result
        span.flags |= rf.LAUNCH_ONLY
        return overlapped

    return communicate


def _post(kwargs: dict[str, Any]) -> int:
    directions = 0
    for name, direction in rf.DIRECTIONS.items():
        if kwargs.get(name) if name.startswith("recv") else kwargs.get(f"tensor_{name}") is not None:
            directions |= direction
            posted[direction] = posted.get(direction, 0) + 1
    return directions


def _time_requests(result: Any, directions: int) -> Any:
    """The result with its pending requests timed; None if it has none."""
    requests = result[2] if type(result) is tuple and len(result) == 3 else None
    if isinstance(requests, dict) and requests:
        timed: Any = {key: _TimedRequest(item, rf.DIRECTIONS.get(key, 0)) for key, item in requests.items()}
    elif isinstance(requests, list) and requests:
        stage = sys.modules["megatron.core.parallel_state"].get_pipeline_model_parallel_rank()
        order = [direction for direction in _REQUEST_ORDERS[stage % 2] if direction & directions]
        order = order if len(order) == len(requests) else [0] * len(requests)
        timed = [_TimedRequest(item, direction) for item, direction in zip(requests, order)]
    else:
        return None
    return result[0], result[1], timed


def wrap_param_wait(original: Function) -> Function:
    @functools.wraps(original)
    def finish_param_sync(owner: Any, *args: Any, **kwargs: Any) -> Any:
        # Every module's forward comes here, and only the first of each bucket has anything to wait for.
        if TIMELINE.spans is None or _PARAM_WAIT.span or not RECORDING.attempt(_is_gathering, owner, args):
            return original(owner, *args, **kwargs)
        return _PARAM_WAIT.stop_after(_PARAM_WAIT.start(), original, owner, *args, **kwargs)

    return finish_param_sync


def _is_gathering(owner: Any, args: tuple[Any, ...]) -> bool:
    if hasattr(owner, "param_gather_handle"):
        return owner.param_gather_handle is not None or not owner.param_gather_dispatched
    return bool(args) and owner.all_gather_handles[args[0]] is not None
