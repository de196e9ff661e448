"""Timing one block, or each call of a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, Iterator, TypeVar, cast

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.device import errors as device_errors
from mindspeed_perf.runtime.timing.timer import Timer

Function = TypeVar("Function", bound=Callable[..., Any])
_MILLISECONDS = {"s": 1e3, "ms": 1.0}


class TimerContext:
    """Make one with `cuda_timer` or `timer`. `elapsed_time` is None until the block ends."""

    def __init__(self, unit: str = "s", *, on_device: bool = False, synchronize: bool = False) -> None:
        if unit not in tuple(_MILLISECONDS):
            raise ValueError(f"unit must be 's' or 'ms', not {unit!r}")
        self.unit = unit
        self.elapsed_time: float | None = None
        self._timer = Timer("block", use_gpu=on_device)
        self._synchronize = synchronize

    @classmethod
    def cuda_timer(cls, unit: str = "s") -> TimerContext:
        """Time on the accelerator in use, or on the host clock if there is none."""
        return cls(unit, on_device=True)

    @classmethod
    def timer(cls, unit: str = "s", use_cuda_sync: bool = False) -> TimerContext:
        """Time on the host clock, if asked with the device idle at both ends."""
        return cls(unit, synchronize=use_cuda_sync)

    def __enter__(self) -> TimerContext:
        self.elapsed_time = None
        self._wait_for_device()
        self._timer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if device_errors.is_job_error(error):  # The device would only raise again, from our call.
            self._timer.reset()
            return
        try:
            self._wait_for_device()
        except BaseException:
            self._timer.reset()
            raise
        self.elapsed_time = cast(float, self._timer.stop()) / _MILLISECONDS[self.unit]

    def _wait_for_device(self) -> None:
        if self._synchronize and device.current().is_initialized() and not device.current().is_capturing():
            device.current().synchronize()


class TimerDecorator:
    """`store_attr` names an attribute of the decorated function that holds its latest time."""

    @staticmethod
    def cuda_timer(
        unit: str = "s", print_result: bool = True, store_attr: str | None = None
    ) -> Callable[[Function], Function]:
        line = "[CUDA Timer] {}: {:.6f} {}\n" if print_result else None
        return _decorator(functools.partial(TimerContext.cuda_timer, unit), line, store_attr)

    @staticmethod
    def timer(
        unit: str = "s", use_cuda_sync: bool = False, print_result: bool = True, store_attr: str | None = None
    ) -> Callable[[Function], Function]:
        ending = " (with CUDA sync)\n" if use_cuda_sync else "\n"
        line = "[Perf Timer] {}: {:.6f} {}" + ending if print_result else None
        return _decorator(functools.partial(TimerContext.timer, unit, use_cuda_sync), line, store_attr)


def _decorator(
    new_context: Callable[[], TimerContext], line: str | None, store_attr: str | None
) -> Callable[[Any], Any]:
    new_context()  # A wrong unit fails here rather than at the first call.

    def decorate(function: Any) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(decorate(function.__func__))
        name = getattr(function, "__name__", type(function).__name__)

        @contextlib.contextmanager
        def measured() -> Iterator[None]:
            # One context for each call, so that recursion and threads do not share a clock.
            context = new_context()
            try:
                with context:
                    yield
            finally:
                if store_attr is not None:
                    setattr(wrapper, store_attr, context.elapsed_time)
                if line is not None and context.elapsed_time is not None:
                    sys.stdout.write(line.format(name, context.elapsed_time, context.unit))

        wrapper = functools.wraps(function)(_around(function, measured))
        if store_attr is not None:
            setattr(wrapper, store_attr, None)
        return wrapper

    return decorate


def _around(function: Any, measured: Callable[[], Any]) -> Callable[..., Any]:
    """Coroutines and generators do their work after the call returns."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with measured():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with measured():
            return (yield from function(*args, **kwargs))

    def plain(*args: Any, **kwargs: Any) -> Any:
        with measured():
            return function(*args, **kwargs)

    if inspect.iscoroutinefunction(function):
        return coroutine
    return generator if inspect.isgeneratorfunction(function) else plain
