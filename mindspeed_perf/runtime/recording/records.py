"""Packs a step's detail spans, and numbers the names and process groups that records refer to."""

from __future__ import annotations

import math
from typing import Generic, Hashable, TypeVar

from mindspeed_perf.runtime.recording.step import Step
from mindspeed_perf.runtime.timing.span import OPEN, Span
from mindspeed_perf.schema.details import DETAIL, Group
from mindspeed_perf.schema.spans import UNFINISHED

Item = TypeVar("Item", bound=Hashable)
_MOST_NUMBERED = 4096


class Numbering(Generic[Item]):
    """Numbers items in the order of their first use, up to a limit."""

    def __init__(self, first_items: list[Item], beyond_limit: int) -> None:
        self.items = first_items
        self.numbers: dict[Item, int] = {}
        self._beyond_limit = beyond_limit

    def number_of(self, item: Item) -> int:
        if item not in self.numbers:
            if len(self.items) >= _MOST_NUMBERED:
                return self._beyond_limit
            self.numbers[item] = len(self.items)
            self.items.append(item)
        return self.numbers[item]


def pack_details(
    step: Step,
    lag_ms: float,
    places: tuple[list[int], list[int]],
    names: Numbering[str],
    groups: Numbering[Group],
) -> bytes:
    """`places` has the chunk and the microbatch of each of the step's spans."""
    kept = [place for place in zip(step.spans, *places) if not place[0].captured]
    outer = {span: (row, chunk, microbatch) for row, (span, chunk, microbatch) in enumerate(kept)}
    details = [detail for detail in step.details if not detail.span.captured]
    rows = {detail: row for row, detail in enumerate(details)}
    packed = []
    for detail in details:
        span = detail.span
        span_row, chunk, microbatch = outer.get(detail.within, (-1, -1, -1))  # type: ignore[arg-type]
        packed.append(
            DETAIL.pack(
                step.number & 0xFFFFFFFF,
                names.number_of(str(span.watch.name)),
                detail.kind,
                chunk if chunk < 128 else -1,
                span.flags | (UNFINISHED if span.host_end_s == OPEN else 0),
                microbatch if microbatch < 32768 else -1,
                *_times_ms(step, span, lag_ms),
                span_row,
                -1 if detail.parent is None else rows.get(detail.parent, -1),
                -1 if detail.group is None else groups.number_of(detail.group),
                detail.layer if detail.layer < 32768 else -1,
                detail.sequence,
                detail.bytes,
                detail.tokens,
                detail.parameters,
            )
        )
    return b"".join(packed)


def _times_ms(step: Step, span: Span, lag_ms: float) -> tuple[float, float, float, float]:
    """The start and the length on the host, and then on the device."""
    host_start_ms = (span.host_start_s - step.span.host_start_s) * 1e3
    host_ms = math.nan if span.host_end_s == OPEN else (span.host_end_s - span.host_start_s) * 1e3
    if not step.asynchronous:
        return host_start_ms, host_ms, host_start_ms, host_ms
    if span.device_ms is None:
        return host_start_ms, host_ms, math.nan, math.nan
    start_ms = math.nan if span.device_end_ms is None else lag_ms + span.device_end_ms - span.device_ms
    return host_start_ms, host_ms, start_ms, span.device_ms
