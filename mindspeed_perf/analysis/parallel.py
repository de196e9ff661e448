"""Spreads independent work over the cores. The results, and their order, are those of a plain loop."""

from __future__ import annotations

import math
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Callable, Iterator, Sequence, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")
Result = TypeVar("Result")
# With more, taking their results would be the slowest part.
_MOST_PROCESSES = 6
# Each holds the arrays of a whole step.
_MOST_THREADS = 2
_MANY_VALUES = 2**21
_LARGEST_BATCH = 64
_BATCHES_PER_PROCESS = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], is_much: bool) -> Iterator[Result]:
    """For work on large arrays, during which numpy lets other threads run."""
    if not is_much or usable_cores() == 1:
        yield from map(work, items)
        return
    error_handling = np.geterr()

    def as_in_this_thread(item: Item) -> Result:
        with np.errstate(**error_handling):
            return work(item)

    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        yield from threads.map(as_in_this_thread, items)


def take_rows(values: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """`values[rows]`, for rows that all exist. Scattered reads wait for memory, and threads wait together."""
    taken = np.empty((len(rows), *values.shape[1:]), values.dtype)

    def take(part: tuple[NDArray[Any], NDArray[Any]]) -> None:
        values.take(part[0], axis=0, out=part[1], mode="clip")  # The default mode goes through a copy.

    parts = list(zip(np.array_split(rows, _MOST_THREADS), np.array_split(taken, _MOST_THREADS)))
    list(in_threads(take, parts, is_much=taken.size >= _MANY_VALUES))
    return taken


def in_processes(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], is_much: bool
) -> Iterator[Result]:
    """For work in Python. `work` takes a batch of the items, and must be safe to repeat.

    What a worker does not deliver is done here, so that an error is raised as it would be without workers.
    """
    count = min(usable_cores(), _MOST_PROCESSES)
    size = min(max(1, math.ceil(len(items) / count / _BATCHES_PER_PROCESS)), _LARGEST_BATCH)
    batches = [items[first : first + size] for first in range(0, len(items), size)]
    # A fork needs no copy of the items, but is safe only on Linux and while no other thread holds a lock.
    may_fork = is_much and count > 1 and sys.platform == "linux" and threading.active_count() == 1
    workers, pipes = [], []
    try:
        with suppress(OSError):  # No more processes or pipes are allowed.
            for number in range(count if may_fork and not multiprocessing.current_process().daemon else 0):
                reader, writer = multiprocessing.Pipe(duplex=False)
                pipes.append(reader)
                arguments = (work, batches[number::count], writer, pipes)
                worker = multiprocessing.get_context("fork").Process(
                    target=_serve, args=arguments, daemon=True
                )
                with writer:
                    worker.start()
                workers.append(worker)
        for number, batch in enumerate(batches):
            results = None
            if number % count < len(workers):
                with suppress(EOFError, OSError):
                    results = pipes[number % count].recv()
            yield from work(batch) if results is None else results
    finally:
        # A worker ends at its next send. Killing it could leave half an index behind.
        for pipe in pipes:
            pipe.close()
        for worker in workers:
            worker.join()


def _serve(
    work: Callable[[Sequence[Item]], list[Result]],
    batches: list[Sequence[Item]],
    writer: Connection,
    readers: list[Connection],
) -> None:
    for reader in readers:
        reader.close()  # So that a send fails once the parent has gone.
    with suppress(Exception, KeyboardInterrupt):  # The parent meets the same error, and reports it.
        for batch in batches:
            writer.send(work(batch))
