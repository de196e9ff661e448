"""A step's spans as Perfetto's slices, and its messages as arrows between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.perfetto.clock import Clock

# A damaged record must not overflow Perfetto's 64-bit nanoseconds.
LONGEST_MS = 1e10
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


class ArrowEnds(NamedTuple):
    """By arrow: the span at that end, and whether the arrow meets its device slice or its host slice."""

    span: Array
    on_device: Array

    def pick(self, of_device: Array, of_host: Array) -> Array:
        return np.where(self.on_device, of_device[self.span], of_host[self.span])

    def only(self, chosen: Array) -> ArrowEnds:
        return ArrowEnds(self.span[chosen], self.on_device[chosen])


class Arrows(NamedTuple):
    tails: ArrowEnds
    heads: ArrowEnds


def device_and_host_slices(row: int, timeline: Timeline, clock: Clock) -> tuple[Slices, Slices]:
    spans = timeline.spans
    host_start_ms = timeline.begin_ms[timeline.column] + spans["host_start_ms"]
    times_ms = np.clip(
        [timeline.start_ms, timeline.end_ms, host_start_ms, host_start_ms + spans["host_ms"]],
        -LONGEST_MS,
        LONGEST_MS,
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


def message_arrows(timeline: Timeline, device: Slices, host: Slices) -> tuple[Arrows, int]:
    """The arrows, and how many messages got none because they seem to arrive before they are sent.

    An arrow goes from the slice that posts a send to the one in which its receive completes. Perfetto
    turns an arrow round if its head's slice began first. So where the receive was already waiting, the
    arrow goes to the slice after it, whose start is where the message arrived.
    """
    messages = timeline.messages
    awaited = messages.recv_done >= 0
    sends, receives = messages.send_posted[awaited], messages.recv_done[awaited]
    tails, heads = ArrowEnds(sends, device.shown[sends]), ArrowEnds(receives, device.shown[receives])
    sent_us = tails.pick(device.start_us, host.start_us)
    too_early = heads.pick(device.end_us, host.end_us) < sent_us - _ROUNDING_US
    for slices, own in ((device, heads.on_device), (host, ~heads.on_device)):
        moving = np.flatnonzero(own & ~too_early)
        if not len(moving):
            continue
        followers = _followers(timeline.column, slices)
        while len(moving):
            moving = moving[slices.start_us[heads.span[moving]] <= sent_us[moving]]
            heads.span[moving] = followers[heads.span[moving]]
            moving = moving[heads.span[moving] >= 0]

    drawn = ~too_early & (heads.span >= 0)
    device.sends[sends[drawn & tails.on_device]] = True
    host.sends[sends[drawn & ~tails.on_device]] = True
    return Arrows(tails.only(drawn), heads.only(drawn)), int(too_early.sum())


def _followers(column: Array, slices: Slices) -> Array:
    """For each span, the first of its rank's slices that begins once it has ended, or -1."""
    shown = np.flatnonzero(slices.shown)
    # Each rank's times get a range of their own, so that one search serves all ranks.
    base_us = column * (slices.end_us.max() - slices.start_us.min() + 1)
    starts_us = base_us + slices.start_us
    order = shown[np.argsort(starts_us[shown], kind="stable")]
    ends_us = np.maximum(base_us + slices.end_us - _ROUNDING_US, starts_us + 1)
    found = np.append(order, -1)[np.searchsorted(starts_us[order], ends_us)]
    return np.where(column[found] == column, found, -1)
