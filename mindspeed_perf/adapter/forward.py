"""The seam inside a forward: which chunk runs, the wait for data, the tokens and the loss function."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, Callable

import wrapt

from mindspeed_perf import run_format as rf
from mindspeed_perf.features import RECORDING
from mindspeed_perf.timing.stopwatch import TIMELINE, Span, Stopwatch

_TOKEN_KEYS = ("tokens", "input_ids", "labels")
_MOST_TOKENS = 2**31 - 1
# With either, the call also carries another microbatch's backward.
_FUSING_KEYWORDS = ("extra_block_kwargs", "return_schedule_plan")
_DATA = Stopwatch("data-wait", essential=False, kind=rf.DATA)
# Apart from the rest of the forward, since many scripts wait here for their data-parallel peers.
_LOSS = Stopwatch("loss-function", essential=False, kind=rf.LOSS)


class _TimedIterator(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        span = _DATA.start()
        try:
            batch = next(self.__wrapped__)
        finally:
            _DATA.stop(span)
        RECORDING.attempt(_count_tokens, span, batch)
        return batch


class _TimedLoss(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        span = _LOSS.start()
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            RECORDING.attempt(_place_in_forward, span)
            _LOSS.stop(span)


def _place_in_forward(span: Span) -> Span | None:
    forward = TIMELINE.open_span(rf.FORWARD)
    if forward is not None:
        span.chunk = forward.chunk
    return forward


def _count_tokens(span: Span, batch: Any) -> None:
    """From shapes alone, so padding is included."""
    forward = _place_in_forward(span)
    # dict first, since the abstract class is slow to ask.
    tokens = _tokens_in(batch) if isinstance(batch, (dict, Mapping)) else None
    if tokens is not None:
        span.detail = min(tokens, _MOST_TOKENS)
        if forward is not None:
            forward.detail = min(max(forward.detail, 0) + tokens, _MOST_TOKENS)


def _tokens_in(batch: Mapping[str, Any]) -> int | None:
    for key in _TOKEN_KEYS:
        shape = getattr(batch.get(key), "shape", None)
        if shape is not None:
            return int(math.prod(shape))
    shape = getattr(batch.get("text"), "shape", None)  # Old releases: inputs and labels in one.
    return int(math.prod(shape[:-1]) * (shape[-1] - 1)) if shape and shape[-1] else None


class ForwardStep:
    """Wraps a script's `forward_step`, which every schedule calls, whoever wrote the schedule."""

    def __init__(self) -> None:
        self.chunks = 1
        self._chunk_of: dict[int, int] = {}
        # The same proxy each time, for scripts that keep state by the iterator's identity.
        self._iterators: dict[int, Any] = {}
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
            result = original(*(RECORDING.attempt(self._enter, args, kwargs) or args), **kwargs)
            return RECORDING.attempt(_time_loss, result) or result

        return forward_step

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) < 2:
            return args
        chunk = self._chunk_of.get(id(args[1]), -1)
        span = TIMELINE.open_span(rf.FORWARD)
        if span is not None:
            span.chunk = chunk
            if kwargs and any(kwargs.get(keyword) for keyword in _FUSING_KEYWORDS):
                span.flags |= rf.FUSED
        if not hasattr(args[0], "__next__"):
            return args
        proxy = self._iterators.get(chunk)
        if proxy is None or proxy.__wrapped__ is not args[0]:
            proxy = self._iterators[chunk] = _TimedIterator(args[0])
        return (proxy, *args[1:])


def _time_loss(result: Any) -> Any:
    if type(result) is tuple and len(result) == 2 and callable(result[1]):
        return result[0], _TimedLoss(result[1])
    return None
