"""The wait for data, measured where the loader is really read, and the tokens that it brings.

That is usually inside a forward. Full-iteration graphs, hybrid context parallelism, sequence packing and
Megatron-Bridge's fine-tuning read the whole batch first, and hand the schedule an iterator over a list.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import threading
from collections.abc import Mapping
from typing import Any, Callable, Iterator

import wrapt

from mindspeed_perf import run_format as rf
from mindspeed_perf.features import RECORDING
from mindspeed_perf.timing.stopwatch import TIMELINE, Stopwatch

_TOKEN_KEYS = ("tokens", "input_ids", "labels")
_MOST_TOKENS = 2**31 - 1
_IN_MEMORY: tuple[type, ...] = (type(iter([])), type(iter(())))
_DATA = Stopwatch("data-wait", essential=False, kind=rf.DATA)


class _WatchedIterator(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __iter__(self) -> Any:
        iterator = iter(self.__wrapped__)
        return self if iterator is self.__wrapped__ else iterator

    def __next__(self) -> Any:
        return _read(next, self.__wrapped__)

    # wrapt refuses these three for a proxy.

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


class _PreloadedIterator(_WatchedIterator):
    """Its batches were read earlier, so its own speed says nothing about the loader."""

    def __next__(self) -> Any:
        batch = next(self.__wrapped__)
        if _DATA.span is None:
            RECORDING.attempt(_count_tokens, None, batch)
        return batch


def is_preloaded(iterator: Any) -> bool:
    # Megatron's RerunDataIterator keeps the real one in `iterable`.
    return isinstance(getattr(iterator, "iterable", iterator), _IN_MEMORY)


class Iterators:
    """Hands out the same proxy for the same iterator, for scripts that keep state by its identity."""

    def __init__(self) -> None:
        self._proxies: dict[object, Any] = {}

    def watched(self, iterator: Any, place: object) -> Any:
        if type(iterator) in (_WatchedIterator, _PreloadedIterator) or not hasattr(iterator, "__next__"):
            return iterator
        proxy = self._proxies.get(place)
        if proxy is None or proxy.__wrapped__ is not iterator:
            proxy_class = _PreloadedIterator if is_preloaded(iterator) else _WatchedIterator
            proxy = self._proxies[place] = proxy_class(iterator)
        return proxy

    def for_step(self, given: Any, at_step_end: contextlib.ExitStack) -> Any:
        """What to pass on in place of a step's iterator, or of its list with one for each model chunk."""
        if not isinstance(given, list):
            return self.watched(given, "step")
        # In place, since the job may keep the list or change it.
        for index, iterator in enumerate(given):
            given[index] = self.watched(iterator, ("step", index))
        at_step_end.callback(_unwrap_all, given)
        return given


def _unwrap_all(iterators: list[Any]) -> None:
    for index, iterator in enumerate(iterators):
        if type(iterator) in (_WatchedIterator, _PreloadedIterator):
            iterators[index] = iterator.__wrapped__


def wrap_loader_next(original: Callable[[Iterator[Any]], Any]) -> Callable[[Iterator[Any]], Any]:
    """torch's DataLoader, for a loop that reads it where we get no iterator to wrap."""

    @functools.wraps(original)
    def next_batch(iterator: Iterator[Any]) -> Any:
        return _read(original, iterator)

    return next_batch


def _read(take: Callable[[Any], Any], iterator: Any) -> Any:
    # Loaders wrap loaders, and the outermost counts. A prefetching thread keeps nobody waiting.
    if _DATA.span is not None or TIMELINE.spans is None or threading.get_ident() != TIMELINE.thread:
        return take(iterator)
    span = _DATA.start()
    try:
        batch = take(iterator)
    except BaseException:
        _DATA.interrupt(span, record=False)  # Often only the end of an epoch.
        raise
    RECORDING.attempt(_count_tokens, span, batch)
    _DATA.stop(span)
    return batch


def _count_tokens(span: Any, batch: Any) -> None:
    """From shapes alone, so padding is included."""
    forward = TIMELINE.open_span(rf.FORWARD)
    # dict first, since the abstract class is slow to ask.
    tokens = _tokens_in(batch) if isinstance(batch, (dict, Mapping)) else None
    if span is not None:
        span.chunk = -1 if forward is None else forward.chunk
        span.detail = -1 if tokens is None else min(tokens, _MOST_TOKENS)
    if forward is not None and tokens is not None:
        forward.detail = min(max(forward.detail, 0) + tokens, _MOST_TOKENS)


def _tokens_in(batch: Mapping[str, Any]) -> int | None:
    for key in _TOKEN_KEYS:
        shape = getattr(batch.get(key), "shape", None)
        if shape is not None:
            return int(math.prod(shape))
    shape = getattr(batch.get("text"), "shape", None)  # Old releases: inputs and labels in one.
    return int(math.prod(shape[:-1]) * (shape[-1] - 1)) if shape and shape[-1] else None
