"""Where the device is: at its oldest unfinished event. Only the stall probe's thread comes here."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

from mindspeed_perf.runtime.device.errors import device_call
from mindspeed_perf.runtime.recording.captures import Captures
from mindspeed_perf.runtime.recording.position import Place, open_spans, places
from mindspeed_perf.runtime.recording.step import Step
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.runtime.timing.span import Span

_STEP = {"name": "step", "kind": "step", "chunk": -1, "microbatch": -1}


class _RecordedEvent(NamedTuple):
    place: Place
    edge: str
    event: Any


class DevicePosition:
    def __init__(self, captures: Captures) -> None:
        self._captures = captures
        self._device_index: int | None = None

    def read(self, steps: Sequence[Step]) -> dict[str, Any] | None:
        """`steps` are those that have not been read, the oldest first. The last is the one that runs."""
        api, still_open = POOL.api, open_spans()
        if api is None or not steps:  # Events exist only on a device that the job has started.
            return None
        if self._captures.open or any(span.captured for span in (steps[-1].span, *still_open)):
            return {"state": "capturing"}
        begun: dict[Span, Place] = {}
        asked = False
        for step in steps:
            for place, edge, event in _events_of(step, still_open if step is steps[-1] else []):
                with self._captures.lock:
                    if self._captures.open:
                        return {"state": "capturing"}
                    finished = self._query(api, place.span, event)
                asked = True
                if not finished:
                    described = _STEP if place.span is step.span else place.to_json()
                    return _position("behind", step, begun, {**described, "edge": edge})
                if edge == "end":
                    begun.pop(place.span, None)
                elif place.span is not step.span:
                    begun[place.span] = place
        return _position("caught_up", steps[-1], begun, None) if asked else None

    @device_call
    def _query(self, api: Any, span: Span, event: Any) -> bool:
        index = span.stream.stream.device_index
        if index != self._device_index:
            # A new thread is on device 0, where its first call would make a context.
            api.set_device(index)
            self._device_index = index
        return bool(event.query())


def _position(state: str, step: Step, begun: dict[Span, Place], event: object) -> dict[str, Any]:
    spans = [place.to_json() for place in begun.values()]
    return {"state": state, "step": step.number, "open_spans": spans, "event": event}


def _events_of(step: Step, still_open: list[Span]) -> Iterator[_RecordedEvent]:
    """In the order in which the host recorded them, which the clock can be too coarse to tell."""
    events: dict[tuple[int, int], _RecordedEvent] = {}
    latest_start = 0
    for index, place in enumerate([*places(step, still_open), Place(step.span, -1, -1)], 1):
        span, pair = place.span, place.span.pair
        latest_start = max(latest_start, span.order)
        if pair is not None:
            events[span.order, 0] = _RecordedEvent(place, "start", pair.start)
            if span in POOL.unread:  # Until then, the end event still stands for an earlier span.
                events[latest_start, index] = _RecordedEvent(place, "end", pair.end)
    return (events[key] for key in sorted(events))
