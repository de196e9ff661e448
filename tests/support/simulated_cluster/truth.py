"""What really happened on a rank, noted below the package. Times are virtual, from the rank's start."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from .faults import Place


@dataclass
class Pass:
    """One forward or backward on the device. `end_ms` is None if the host never left it."""

    place: Place
    start_ms: float
    end_ms: float | None = None
    #: Kernel time by part of the model. Repeated forward work is under "recompute".
    work_ms: Counter = field(default_factory=Counter)
    #: How long its stream stood still for collectives.
    exposed_ms: float = 0.0


@dataclass
class Communication:
    """One collective, send or receive."""

    place: Place
    operation: str
    #: The group's description, such as "TENSOR_MODEL_PARALLEL_GROUP".
    group: str
    ranks: tuple[int, ...]
    nbytes: int
    transfer_ms: float
    #: How long a stream stood still for it, and the part of that before the last member arrived.
    exposed_ms: float = 0.0
    peer_wait_ms: float = 0.0


@dataclass
class Step:
    """From one `train_step` to the next, with any evaluation or checkpoint. The last ends with its own."""

    number: int
    start_ms: float
    step_ms: float = 0.0
    #: The host's wait for the device, and apart from that its wait for the NPU's launch thread.
    host_wait_ms: float = 0.0
    drain_ms: float = 0.0
    calls: Counter = field(default_factory=Counter)
    loss: float | None = None
    grad_norm: float | None = None
    optimizer_ms: float = 0.0
    #: When `train_step` returned.
    allocated_bytes: int = 0


@dataclass
class Truth:
    steps: list[Step] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    communications: list[Communication] = field(default_factory=list)
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    calls: Counter = field(default_factory=Counter)
    #: Where the host blocked for ever: its place, and its functions from the outside in.
    blocked_at: Place | None = None
    blocked_in: list[str] = field(default_factory=list)
    #: For a hook's own findings.
    notes: dict = field(default_factory=dict)

    def passes_of(self, step: int, phase: str) -> list[Pass]:
        return [one for one in self.passes if (one.place.step, one.place.phase) == (step, phase)]

    def exposed_ms(self, step: int, group: str = "") -> float:
        """In that step, for the groups whose description contains `group`."""
        return sum(
            one.exposed_ms for one in self.communications if one.place.step == step and group in one.group
        )
