"""Steps as operations with explicit dependencies. Every source gives these, and one builder takes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_perf.analysis.recorded_step import Pause
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import Messages
from mindspeed_perf.schema.spans import SpanKind

#: What clocks, and the ends of a collective's members, may differ by.
SLACK_MS = 0.3


class Order(NamedTuple):
    """Each operation in `later` starts after the one at the same place in `earlier` has ended."""

    later: Array
    earlier: Array


class Collectives(NamedTuple):
    """No member ends before all members with the same number in `groups` have started."""

    members: Array
    groups: Array


class LeadIn(NamedTuple):
    """The time that a rank spends outside all its operations, counted before its first."""

    first_operations: Array
    ms: Array


@dataclass
class Operations:
    """A sample of steps that all have the same operations. Dependencies hold indices of operations."""

    #: By step: its row in the step table, and how long it took.
    rows: Array
    measured_ms: Array
    #: By operation. Those with the same number in `type` would take equally long without stragglers.
    kind: Array
    type: Array
    is_transfer: Array
    column: Array
    chunk: Array
    microbatch: Array
    #: By operation and step.
    start_ms: Array
    end_ms: Array
    pauses: dict[SpanKind, Pause]
    order: Order
    collectives: list[Collectives]
    messages: Messages
    #: None if the dependencies are looser than the job's own. A gap may then hide a wait, and is dropped.
    lead_in: LeadIn | None
