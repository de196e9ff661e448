"""The wait for data, measured where the loader is really read, and the tokens that it brings.

That is usually inside a forward. Full-iteration graphs, hybrid context parallelism, sequence packing and
Megatron-Bridge's fine-tuning read the whole batch first, and hand the schedule an iterator over a list.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import threading
from collections.abc import Mapping
from typing import Any, Callable, Iterator

import wrapt

from mindspeed_perf.runtime import compiling
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.signals import StepCall
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE, Stopwatch
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.step_internals import HYBRID_CP_WRAPPER, tokens_in

_MOST_TOKENS = 2**31 - 1
_IN_MEMORY: tuple[type, ...] = (type(iter([])), type(iter(())))


class _WatchedIterator(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, iterator: Any, read: Callable[[Any], Any]) -> None:
        super().__init__(iterator)
        self._self_read = read  # wrapt keeps an attribute with this prefix on the proxy.

    def __iter__(self) -> Any:
        iterator = iter(self.__wrapped__)
        return self if iterator is self.__wrapped__ else iterator

    def __next__(self) -> Any:
        return self._self_read(self.__wrapped__)

    # wrapt refuses these three for a proxy.

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


class LoaderTiming:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._watch = Stopwatch("data-wait", essential=False, kind=SpanKind.DATA)
        # The same proxy for the same iterator, for scripts that keep state by its identity.
        self._proxies: dict[object, Any] = {}
        self._is_compiling = compiling.check()
        #: While the job evaluates, in a loop of its own.
        self.paused = False

    def watched(self, iterator: Any, place: object, must_last: bool = False) -> Any:
        """With `must_last`, an iterator that is new in each step is taken to hold batches read earlier."""
        if type(iterator) is _WatchedIterator or not hasattr(iterator, "__next__"):
            return iterator
        if type(iterator).__name__ == HYBRID_CP_WRAPPER:
            return iterator
        proxy = self._proxies.get(place)
        if proxy is None or proxy.__wrapped__ is not iterator:
            # Megatron's RerunDataIterator keeps the real one in `iterable`.
            preloaded = isinstance(getattr(iterator, "iterable", iterator), _IN_MEMORY)
            read = self._read_preloaded if preloaded or (must_last and proxy is not None) else self._read
            if not self._proxies:
                # Before multiprocessing's exit handler. It would wait for ever for the workers of a loader
                # that we keep alive, if they catch SIGTERM, as with --exit-signal-handler.
                atexit.register(self._proxies.clear)
            proxy = self._proxies[place] = _WatchedIterator(iterator, read)
        return proxy

    def watch_step(self, call: StepCall) -> None:
        """A step gets one iterator, or a list with one for each model chunk."""
        loaders, must_last = call.get("data_iterator"), not call.is_train_step
        if type(loaders).__name__ == HYBRID_CP_WRAPPER:
            call.at_end.callback(setattr, loaders, "data_iterator", loaders.data_iterator)
            loaders.data_iterator = self.watched(loaders.data_iterator, "step")
        elif isinstance(loaders, list):
            # In place, since the job may keep the list or change it.
            for index, iterator in enumerate(loaders):
                loaders[index] = self.watched(iterator, ("step", index), must_last)
            call.at_end.callback(_unwrap_all, loaders)
        else:
            call.replace("data_iterator", self.watched(loaders, "step", must_last))

    def pause(self, at_end: contextlib.ExitStack) -> None:
        self.paused = True
        at_end.callback(setattr, self, "paused", False)

    def wrap_loader_next(self, original: Callable[[Iterator[Any]], Any]) -> Callable[[Iterator[Any]], Any]:
        """torch's DataLoader, for a loop that reads it where we get no iterator to wrap."""

        @functools.wraps(original)
        def next_batch(iterator: Iterator[Any]) -> Any:
            return self._read(iterator, original)

        return next_batch

    def _read(self, iterator: Any, take: Callable[[Any], Any] = next) -> Any:
        watch = self._watch
        if self._is_compiling() or self.paused or TIMELINE.spans is None:
            return take(iterator)
        # Loaders wrap loaders, and the outermost counts. A prefetching thread keeps nobody waiting.
        if watch.span is not None or threading.get_ident() != TIMELINE.thread:
            return take(iterator)
        span = watch.start()
        try:
            batch = take(iterator)
        except StopIteration:
            watch.stop(span)
            raise
        except BaseException:
            watch.interrupt(span)
            raise
        self._guard.attempt(_count_tokens, span, batch)
        watch.stop(span)
        return batch

    def _read_preloaded(self, iterator: Any) -> Any:
        batch = next(iterator)
        if not self._is_compiling() and self._watch.span is None:
            self._guard.attempt(_count_tokens, None, batch)
        return batch


def _unwrap_all(iterators: list[Any]) -> None:
    for index, iterator in enumerate(iterators):
        if type(iterator) is _WatchedIterator:
            iterators[index] = iterator.__wrapped__


def _count_tokens(span: Span | None, batch: Any) -> None:
    """From shapes alone, so padding is included."""
    forward = TIMELINE.open_span(SpanKind.FORWARD)
    # dict first, since the abstract class is slow to ask.
    tokens = tokens_in(batch) if isinstance(batch, (dict, Mapping)) else None
    if span is not None:
        span.chunk = -1 if forward is None else forward.chunk
        span.detail = -1 if tokens is None else min(tokens, _MOST_TOKENS)
    if forward is not None and tokens is not None:
        forward.detail = min(max(forward.detail, 0) + tokens, _MOST_TOKENS)
