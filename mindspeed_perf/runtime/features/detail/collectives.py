"""Times collectives at the methods of `ProcessGroup` and at `Work.wait`.

Megatron binds torch's functions at import, and `P2POp` refuses a wrapped `isend`, so those cannot be hooked.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Iterable

import torch

from mindspeed_perf.runtime.features.detail.sampling import Sampler
from mindspeed_perf.runtime.features.detail.tracker import Tracker
from mindspeed_perf.runtime.hooks import Hook, HookSet
from mindspeed_perf.runtime.recording import process_groups
from mindspeed_perf.runtime.recording.step import Detail
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE
from mindspeed_perf.schema.details import BYPASSED, DetailKind, Group
from mindspeed_perf.schema.spans import LAUNCH_ONLY, SAMPLED
from mindspeed_perf.stacks import parallel_groups
from mindspeed_perf.stacks.hook_targets import Target

Function = Callable[..., Any]
_C10D = "torch.distributed.distributed_c10d"
# Each release of torch has some of these.
_METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
        *("all_gather_single", "all_gather_single_coalesced"),
    ),
    "reduce_scatter": (
        *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
        *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    **{name: (name,) for name in ("broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv")},
}
_BATCH_OF_TRANSFERS = "send_recv"


@dataclass
class _WatchedGroup:
    group: Group
    torch_sequence: int | None
    calls: int = 0
    #: A backend may count a call once for each of its tensors.
    most_operations: int = 0
    #: While calls are only queued, to be launched as one: the operation and the bytes of each.
    batch: list[tuple[str, int]] | None = None


class CollectiveTiming:
    def __init__(self, tracker: Tracker, sampler: Sampler) -> None:
        self._tracker = tracker
        self._sampler = sampler
        self._hooks = HookSet()
        self._groups: dict[Any, _WatchedGroup] = {}
        # Weak, since a Work keeps its tensors alive.
        self._launches: weakref.WeakKeyDictionary[Any, Detail] = weakref.WeakKeyDictionary()

    def hook(self) -> None:
        members = process_groups.members_by_group()
        for name, group in parallel_groups.named_groups():
            ranks = members.get(group, ())
            if len(ranks) > 1 and group not in self._groups:
                described = Group(name, min(ranks), len(ranks))
                self._groups[group] = _WatchedGroup(described, process_groups.sequence_number(group))
        if not self._groups:
            return
        # For a subclass written in Python, torch's C++ would call our wrapper again, without end.
        if any(type(group) is not torch.distributed.ProcessGroup for group in members):
            self._tracker.not_measured.update({one.group.axis: BYPASSED for one in self._groups.values()})
            return
        wraps: dict[str, Callable[[Function], Function]] = {
            "Work.wait": self._wrap_wait,
            "ProcessGroup._start_coalescing": self._wrap_start_of_batch,
            "ProcessGroup._end_coalescing": functools.partial(self._wrap_call, None),
        }
        for operation, methods in _METHODS.items():
            for method in methods:
                wraps[f"ProcessGroup.{method}"] = functools.partial(self._wrap_call, operation)
        owners = [self._tracker.guard]
        self._hooks.add(Hook(Target(_C10D, path), owners, wrap) for path, wrap in wraps.items())
        self._hooks.install(late=False)

    def unhook(self) -> None:
        self._hooks.close()
        self._groups.clear()

    def note_what_bypassed_us(self) -> None:
        """Compiled and functional collectives call no Python method, but torch still counts them."""
        for group, watched in self._groups.items():
            before, now = watched.torch_sequence, process_groups.sequence_number(group)
            if before is not None and now is not None and now - before > watched.most_operations:
                self._tracker.not_measured.setdefault(watched.group.axis, BYPASSED)

    def _wrap_call(self, operation: str | None, original: Function) -> Function:
        """An operation of None launches a batch."""
        run = self._tracker.run

        @functools.wraps(original)
        def call(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            detail = run(self._begin_call, operation, group, (*args, *kwargs.values()))
            if detail is None:
                return original(group, *args, **kwargs)
            work = self._interrupting(detail, original, group, *args, **kwargs)
            run(self._call_returned, detail, work)
            return work

        return call

    def _wrap_wait(self, original: Function) -> Function:
        run = self._tracker.run

        @functools.wraps(original)
        def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
            detail = run(self._begin_wait, work)
            if detail is None:
                return original(work, *args, **kwargs)
            result = self._interrupting(detail, original, work, *args, **kwargs)
            run(self._tracker.end, detail)
            return result

        return wait

    def _wrap_start_of_batch(self, original: Function) -> Function:
        @functools.wraps(original)
        def start_coalescing(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._tracker.run(self._open_batch, group)
            return original(group, *args, **kwargs)

        return start_coalescing

    def _interrupting(self, detail: Detail, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException:
            self._tracker.interrupt(detail)
            raise

    def _open_batch(self, group: Any) -> None:
        watched = self._groups.get(group)
        if watched is not None:
            watched.batch = []
            watched.most_operations += 1

    def _begin_call(self, operation: str | None, group: Any, values: tuple[Any, ...]) -> Detail | None:
        watched = self._groups.get(group)
        if watched is None:
            return None
        watched.most_operations += max(map(_tensors_in, values[:2]), default=1)
        if not _on_the_steps_thread():
            return None
        if operation is not None and watched.batch is not None:
            watched.batch.append((operation, _largest_buffer(values)))
            return None
        batch, watched.batch = watched.batch, None
        watched.calls += 1
        within = self._sampler.open_pass()
        in_sampled_pass = within is not None and bool(within.flags & SAMPLED)
        axis = watched.group.axis
        if within is not None and not in_sampled_pass and axis != "dp":
            return None
        blocking = _is_blocking(sys._getframe())
        # Overlapped gradient syncs and parameter gathers are in one microbatch only, so all are kept.
        is_sample = within is not None and (blocking or axis != "dp")
        if is_sample and not in_sampled_pass:
            return None
        if operation is not None:
            size = _largest_buffer(values)
        elif batch:
            operation = _BATCH_OF_TRANSFERS if batch[0][0] in ("send", "recv") else batch[0][0]
            size = sum(size for name, size in batch if name != "recv") or sum(size for _, size in batch)
        else:
            return None
        detail = self._tracker.begin(operation, DetailKind.COLLECTIVE, within, axis)
        if detail is not None:
            detail.group, detail.sequence, detail.bytes = watched.group, watched.calls - 1, size
            detail.span.flags |= (SAMPLED if is_sample else 0) | (0 if blocking else LAUNCH_ONLY)
        return detail

    def _call_returned(self, detail: Detail, work: Any) -> None:
        if work is None:  # Newer backends wait by themselves.
            detail.span.flags &= ~LAUNCH_ONLY
        else:
            self._launches[work] = detail
        if work is None or detail.span.flags & LAUNCH_ONLY:
            self._tracker.end(detail)

    def _begin_wait(self, work: Any) -> Detail | None:
        launch = self._launches.pop(work, None) if _on_the_steps_thread() else None
        if launch is None or launch.group is None:
            return None
        if not launch.span.flags & LAUNCH_ONLY:
            return launch  # Its span is still open, and ends with this wait.
        name, within = launch.span.watch.name, self._sampler.open_pass()
        detail = self._tracker.begin(name, DetailKind.COLLECTIVE_WAIT, within, launch.group.axis)
        if detail is not None:
            detail.group, detail.sequence, detail.bytes = launch.group, launch.sequence, launch.bytes
            detail.span.flags |= launch.span.flags & SAMPLED
        return detail


def _on_the_steps_thread() -> bool:
    """Or on autograd's. Another thread may not have chosen a device, and an event would open the first."""
    return threading.get_ident() == TIMELINE.thread or torch._C._current_graph_task_id() != -1


def _is_blocking(frame: FrameType | None) -> bool:
    """Whether torch waits right after this call. Only newer releases say so in the call's options."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("mindspeed_perf.runtime"):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != _C10D:
        return False
    variables = frame.f_locals
    return not variables.get("async_op", variables.get("async_ops", True))


def _largest_buffer(values: Iterable[Any]) -> int:
    """The size by which nccl-tests goes: a gather's output, or a scatter's input."""
    return max(map(_bytes_in, values), default=0)


def _tensors_in(value: Any) -> int:
    """At least one. gloo runs a reduce-scatter of a list as an all-reduce for each of its inputs."""
    return max(1, sum(map(_tensors_in, value))) if type(value) is list else 1


def _bytes_in(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return int(value.numel() * value.element_size())
    return sum(map(_bytes_in, value)) if type(value) is list else 0
