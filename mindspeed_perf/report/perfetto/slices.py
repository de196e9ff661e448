"""A step's spans as Perfetto's slices, and its messages as arrows between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.perfetto.clock import Clock

# A damaged record must not overflow Perfetto's 64-bit nanoseconds.
_LONGEST_MS = 1e10
_ROUNDING_US = 1


@dataclass
class Slices:
    """One step's spans on one clock, the device's or the host's. Each array has an entry for each span."""

    title: str
    shown: Array
    start_us: Array
    end_us: Array

    def __post_init__(self) -> None:
        self.end_us = np.maximum(self.end_us, self.start_us + 1)
        #: Whether an arrow leaves from it.
        self.sends = np.zeros_like(self.shown)
        #: Its track, once it is written.
        self.tid = np.zeros_like(self.start_us)


class Arrow(NamedTuple):
    source: Slices
    tail: int
    target: Slices
    head: int


def device_and_host_slices(row: int, timeline: Timeline, clock: Clock) -> tuple[Slices, Slices]:
    spans = timeline.spans
    host_start_ms = timeline.begin_ms[timeline.column] + spans["host_start_ms"]
    times_ms = np.clip(
        [timeline.start_ms, timeline.end_ms, host_start_ms, host_start_ms + spans["host_ms"]],
        -_LONGEST_MS,
        _LONGEST_MS,
    )
    times_ms += clock.offset_ms(row, timeline, times_ms.min(), times_ms.max())
    # Whole microseconds are read back exactly, so what nests here nests in the viewer.
    start_us, end_us, host_start_us, host_end_us = np.rint(times_ms * 1e3).astype(np.int64)
    # On CPU the device's times would only repeat the host's.
    has_device = np.array([place.device.partition(":")[0] not in ("", "cpu") for place in timeline.ranks])
    return (
        Slices("Device", has_device[timeline.column] & ~timeline.on_host, start_us, end_us),
        Slices("Host", np.ones(len(spans), dtype=bool), host_start_us, host_end_us),
    )


def message_arrows(timeline: Timeline, device: Slices, host: Slices) -> tuple[list[Arrow], int]:
    """The arrows, and how many messages got none because they seem to arrive before they are sent.

    An arrow goes from the slice that posts a send to the one in which its receive completes. Perfetto
    turns an arrow round if its head's slice began first. So where the receive was already waiting, the
    arrow goes to the slice after it, whose start is where the message arrived.
    """
    arrows, too_early = [], 0
    messages = timeline.messages
    followers = {slices.title: _followers(timeline.column, slices) for slices in (device, host)}
    for send, receive in zip(messages.send_posted.tolist(), messages.recv_done.tolist()):
        if receive < 0:
            continue
        source = device if device.shown[send] else host
        target = device if device.shown[receive] else host
        sent_us = source.start_us[send]
        if target.end_us[receive] < sent_us - _ROUNDING_US:
            too_early += 1
            continue
        head = receive
        while head >= 0 and target.start_us[head] <= sent_us:
            head = followers[target.title][head]
        if head >= 0:
            source.sends[send] = True
            arrows.append(Arrow(source, send, target, head))
    return arrows, too_early


def _followers(column: Array, slices: Slices) -> list[int]:
    """For each span, the first of its rank's slices that begins once it has ended, or -1."""
    shown = np.flatnonzero(slices.shown)
    # Each rank's times get a range of their own, so that one search serves all ranks.
    base_us = column * (slices.end_us.max() - slices.start_us.min() + 1)
    starts_us = base_us + slices.start_us
    order = shown[np.argsort(starts_us[shown], kind="stable")]
    ends_us = np.maximum(base_us + slices.end_us - _ROUNDING_US, starts_us + 1)
    found = np.append(order, -1)[np.searchsorted(starts_us[order], ends_us)]
    return list(np.where(column[found] == column, found, -1).tolist())
