"""Collectives and transfers that only enqueue. gloo moves the data, and the cost model gives the time.

`Work.wait()` holds the process until the peers have queued theirs, but not the host's virtual clock.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict, deque

import torch
from torch.distributed import ProcessGroup, Work, get_process_group_ranks

from .tensors import is_on_device, tensors_in, unobserved
from .truth import Communication

_OPERATIONS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("_allgather_base", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "send", "recv"),
)


class _QueuedWork(Work):
    """It has no `wait` of its own, so that wrapping `Work.wait` sees it."""

    def __init__(self, channel, index, record, gloo_work, tensors):
        super().__init__()
        self.channel, self.index, self.record = channel, index, record
        self.gloo_work, self.tensors = gloo_work, tensors
        self.blocks_host = False
        self.start_ms = self.end_ms = None


class Collectives:
    def __init__(self, rank, arrivals):
        self._rank, self._device, self._arrivals = rank, rank.device, arrivals
        self._counts = Counter()
        self._unfinished = defaultdict(deque)
        self._last_end_ms = 0.0
        self._gloo_wait = Work.wait

    def install(self):
        for name in _OPERATIONS:
            if hasattr(ProcessGroup, name):
                setattr(ProcessGroup, name, self._enqueuing(name, getattr(ProcessGroup, name)))

        def wait(work, *args, **options):
            if isinstance(work, _QueuedWork):
                return self._wait(work)
            return self._gloo_wait(work, *args, **options)

        def is_completed(work):
            self._finish(work)
            return work.end_ms <= self._device.host_ms

        Work.wait, _QueuedWork.is_completed = wait, is_completed
        self._device.finish_communication = self._finish_all

    def _enqueuing(self, name, operation):
        @functools.wraps(operation)
        def enqueue(group, *args, **options):
            device, costs, place = self._device, self._rank.job.costs, self._rank.place
            tensors = list(tensors_in(args))
            on_device = name == "barrier" or any(map(is_on_device, tensors))
            channel, members = _channel(name, group, args)
            nbytes = max(sum(tensor.nbytes for tensor in tensors_in([one])) for one in (*args, None))
            slowdown = math.prod(
                one.transfer_factor(place, group.group_desc) for one in self._rank.job.faults
            )
            sent_bytes = nbytes * _share_sent(name, len(members))
            transfer_ms = costs.transfer_ms(sent_bytes) * slowdown if len(members) > 1 else 0.0
            record = Communication(place, name, group.group_desc, members, nbytes, transfer_ms)
            if on_device:
                device.note("collective")
                device.host_work(costs.host_launch_ms)
                device.launch(0)
            with unobserved():
                # Megatron frees an activation once its send is queued, and may never wait for the send.
                lend, keep = (_copy, []) if name == "send" else (_alias, [one.data for one in tensors])
                gloo_work = operation(group, *_map_tensors(lend, args), **options)
            work = _QueuedWork(channel, self._counts[channel], record, gloo_work, keep)
            work.blocks_host = name == "barrier" or not on_device
            self._counts[channel] += 1
            self._unfinished[channel].append(work)
            self._rank.truth.communications.append(record)
            ready_ms = device.stream_position_ms() if on_device else device.host_ms
            self._arrivals.arrive(channel, work.index, len(members), ready_ms, transfer_ms)
            return work

        return enqueue

    def _wait(self, work):
        self._finish(work)
        device = self._device
        reached_ms = device.stream_position_ms()
        if work.blocks_host:
            device.wait_until(work.end_ms)
        else:
            device.launch_until(work.end_ms)
        if work.end_ms > reached_ms:
            work.record.exposed_ms += work.end_ms - reached_ms
            work.record.peer_wait_ms += max(0.0, work.start_ms - reached_ms)
            if self._rank.open_pass is not None:
                self._rank.open_pass.exposed_ms += work.end_ms - reached_ms
        return True

    def _finish(self, work):
        """Learn the times of this work and of those before it, and let their data arrive."""
        while work.end_ms is None:
            oldest = self._unfinished[work.channel].popleft()
            times = self._arrivals.wait(self._rank.number, oldest.channel, oldest.index)
            oldest.start_ms, oldest.end_ms = times or (math.inf, math.inf)
            self._last_end_ms = max(self._last_end_ms, oldest.end_ms)
            if times is None:
                self._unfinished["never"].append(oldest)  # gloo still has its addresses.
                continue
            with unobserved():
                self._gloo_wait(oldest.gloo_work)
            oldest.gloo_work = oldest.tensors = None

    def _finish_all(self):
        for queue in list(self._unfinished.values()):
            if queue:
                self._finish(queue[-1])
        return self._last_end_ms


def _share_sent(name, members):
    """What a rank's link carries in a ring, over the whole buffer. An all-reduce scatters, then gathers."""
    one_round = (members - 1) / members
    if name.startswith("allreduce"):
        return 2 * one_round
    return one_round if any(part in name for part in ("allgather", "all_gather", "reduce_scatter")) else 1


def _channel(name, group, args):
    """A group's collectives share a channel, and its transfers have one for each direction of each pair."""
    members = tuple(get_process_group_ranks(group))
    if name not in ("send", "recv"):
        return f"{group.group_name} of {members[0]}", members
    pair = members[group.rank()], members[args[1]]
    source, destination = pair if name == "send" else reversed(pair)
    return f"{group.group_name} from {source} to {destination}", (source, destination)


def _map_tensors(change, values):
    return [
        change(one) if torch.is_tensor(one) else _map_tensors(change, one) if isinstance(one, list) else one
        for one in values
    ]


def _copy(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _alias(tensor):
    """The same memory, not owned: gloo's threads let go of a tensor at a moment that varies between runs."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
