"""The faults that a test can plant. None changes a loss."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Container, NamedTuple

EVERY_STEP = range(1, 2**31)


class Place(NamedTuple):
    """Where a rank's host is."""

    rank: int
    replica: int = 0
    #: From 1; zero during set-up.
    step: int = 0
    #: "step" (its start), "forward", "data", "backward", "optimizer", or "after_step", where Megatron logs.
    phase: str = "setup"
    #: Counted for each chunk, and zero outside a forward or backward.
    microbatch: int = 0
    chunk: int = 0


class Fault:
    def compute_factor(self, place: Place) -> float:
        return 1.0

    def transfer_factor(self, place: Place, group: str) -> float:
        return 1.0

    def on_entering(self, place: Place, device) -> None:
        """Called at the start of each phase."""


@dataclass(frozen=True)
class SlowDevice(Fault):
    ranks: Container[int]
    factor: float
    steps: Container[int] = EVERY_STEP

    def compute_factor(self, place):
        return self.factor if place.rank in self.ranks and place.step in self.steps else 1.0


@dataclass(frozen=True)
class SlowLink(Fault):
    """Slows whatever these ranks take part in, within the groups whose description contains `group`."""

    ranks: Container[int]
    factor: float
    group: str = ""
    steps: Container[int] = EVERY_STEP

    def transfer_factor(self, place, group):
        slow = place.rank in self.ranks and place.step in self.steps and self.group in group
        return self.factor if slow else 1.0


@dataclass(frozen=True)
class UnevenMicrobatches(Fault):
    """Each microbatch has its own cost, on every stage alike: one on average, with a long tail."""

    spread: float = 0.8

    def compute_factor(self, place):
        if place.phase not in ("forward", "backward"):
            return 1.0
        draw = random.Random(f"{place.replica}:{place.step}:{place.microbatch}").random()
        return 1 + self.spread * (4 * draw**3 - 1)


@dataclass(frozen=True)
class Jitter(Fault):
    """Each forward and backward of each rank is late by a draw of its own, with a long tail."""

    spread: float = 1.0
    steps: Container[int] = EVERY_STEP

    def compute_factor(self, place):
        if place.phase not in ("forward", "backward") or place.step not in self.steps:
            return 1.0
        return 1 + self.spread * 4 * random.Random(str(place)).random() ** 6


@dataclass(frozen=True)
class HostPause(Fault):
    """The host stops for `ms`, which may be `math.inf`, in one microbatch or (None) in all of them."""

    rank: int
    ms: float
    steps: Container[int] = EVERY_STEP
    phase: str = "forward"
    microbatch: int | None = 0

    def on_entering(self, place, device):
        here = (place.rank, place.phase, place.chunk) == (self.rank, self.phase, 0)
        if here and place.step in self.steps and self.microbatch in (None, place.microbatch):
            device.host_work(self.ms)


@dataclass(frozen=True)
class _AtOnePlace(Fault):
    rank: int
    step: int
    phase: str = "forward"
    microbatch: int = 0

    def is_at(self, place):
        return place == Place(self.rank, place.replica, self.step, self.phase, self.microbatch)


@dataclass(frozen=True)
class HungKernel(_AtOnePlace):
    """The next kernel never ends."""

    def on_entering(self, place, device):
        if self.is_at(place):
            device.next_kernel_ms = math.inf


@dataclass(frozen=True)
class DeviceError(_AtOnePlace):
    """An operator fails. Its error surfaces in the next device call, or in the next one named `call`."""

    call: str | None = None

    def on_entering(self, place, device):
        if self.is_at(place):
            device.fail_operator(self.call)
