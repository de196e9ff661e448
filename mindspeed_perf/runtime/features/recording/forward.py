"""The hook inside a forward: which chunk runs, its iterator, and the loss function."""

from __future__ import annotations

import functools
from typing import Any, Callable

import wrapt

from mindspeed_perf.runtime.features.recording.data import LoaderTiming
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE, Stopwatch
from mindspeed_perf.schema.spans import FUSED, SpanKind
from mindspeed_perf.stacks.step_internals import FUSING_KEYWORDS


class _TimedLoss(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, loss_function: Any, watch: Stopwatch) -> None:
        super().__init__(loss_function)
        self._self_watch = watch  # wrapt keeps an attribute with this prefix on the proxy.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        span, forward = self._self_watch.start(), TIMELINE.open_span(SpanKind.FORWARD)
        if forward is not None:
            span.chunk = forward.chunk
        return self._self_watch.stop_after(span, self.__wrapped__, *args, **kwargs)


class ForwardStep:
    """Wraps a script's `forward_step`, which every schedule calls, whoever wrote the schedule."""

    def __init__(self, guard: Guard, data: LoaderTiming) -> None:
        self._guard = guard
        self._data = data
        # Apart from the rest of the forward, since many scripts wait here for their data-parallel peers.
        self._loss_watch = Stopwatch("loss-function", essential=False, kind=SpanKind.LOSS)
        self.chunks = 1
        self._chunk_of: dict[int, int] = {}
        self._original: Any = None
        self._wrapper: Any = None

    def around(self, original: Callable[..., Any], model: Any) -> Callable[..., Any]:
        chunks = model if isinstance(model, list) else [model]
        self.chunks = len(chunks)
        self._chunk_of = {}
        for index, chunk in enumerate(chunks):
            # Some schedules take DDP's and Float16Module's wrappers off first.
            for _ in range(4):
                self._chunk_of[id(chunk)] = index
                chunk = getattr(chunk, "_modules", {}).get("module", chunk)
        if original is not self._original and original is not self._wrapper:
            self._original, self._wrapper = original, self._wrap(original)
        return self._wrapper  # type: ignore[no-any-return]

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def forward_step(*args: Any, **kwargs: Any) -> Any:
            result = original(*(self._guard.attempt(self._enter, args, kwargs) or args), **kwargs)
            return self._guard.attempt(self._time_loss, result) or result

        return forward_step

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) < 2:
            return args
        chunk = self._chunk_of.get(id(args[1]), -1)
        span = TIMELINE.open_span(SpanKind.FORWARD)
        if span is not None:
            span.chunk = chunk
            if kwargs and any(kwargs.get(keyword) for keyword in FUSING_KEYWORDS):
                span.flags |= FUSED
        return (self._data.watched(args[0], chunk), *args[1:])

    def _time_loss(self, result: Any) -> Any:
        if type(result) is tuple and len(result) == 2 and callable(result[1]):
            return result[0], _TimedLoss(result[1], self._loss_watch)
        return None
