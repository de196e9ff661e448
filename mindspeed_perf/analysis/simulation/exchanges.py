"""Where each of Megatron's schedules posts its transfers between the passes, and where it waits for them."""

from __future__ import annotations

from collections import deque
from typing import Protocol

from mindspeed_perf.analysis.simulation.schedules import Action, Schedule
from mindspeed_perf.schema.spans import RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV, SpanKind

_FORWARD, _BACKWARD = SpanKind.FORWARD, SpanKind.BACKWARD
_SEND, _RECV = {_FORWARD: SEND_NEXT, _BACKWARD: SEND_PREV}, {_FORWARD: RECV_PREV, _BACKWARD: RECV_NEXT}


class Stage(Protocol):
    """Is told what one stage does, in its order."""

    number: int

    def compute(self, action: Action) -> None: ...

    def post(self, *directions: int) -> list[int]:
        """Returns a message for each direction that is not zero."""

    def wait(self, messages: list[int]) -> None: ...


def play(stage: Stage, schedule: Schedule, microbatches: int, overlaps_transfers: bool) -> None:
    actions = schedule.actions(stage.number, microbatches)
    if schedule.chunks == 1:
        _play_plain(stage, schedule, actions)
    else:
        _play_interleaved(stage, schedule, actions, overlaps_transfers)


def _play_plain(stage: Stage, schedule: Schedule, actions: list[Action]) -> None:
    """A pass's output and the next pass's input go as one batch if they share a peer."""
    peers = (SEND_PREV | RECV_PREV) * (stage.number > 0)
    peers |= (SEND_NEXT | RECV_NEXT) * (stage.number < schedule.stages - 1)
    previous, send = None, 0
    for action in actions:
        if action.kind is previous:
            stage.wait(stage.post(send))
            send = 0
        stage.wait(stage.post(send, _RECV[action.kind] & peers))
        stage.compute(action)
        previous, send = action.kind, _SEND[action.kind] & peers
    stage.wait(stage.post(send))


class _Direction:
    """The forwards or the backwards of an interleaved stage."""

    def __init__(self, stage: Stage, schedule: Schedule, actions: list[Action], kind: SpanKind) -> None:
        self._stage, self._kind, self._lag = stage, kind, schedule.stages - 1
        self.actions = [action for action in actions if action.kind is kind]
        order = 1 if kind is _FORWARD else -1
        first_stage, last_stage = (0, schedule.stages - 1)[::order]
        self._first_chunk, self._last_chunk = (0, schedule.chunks - 1)[::order]
        self._leads, self._trails = stage.number == first_stage, stage.number == last_stage
        self._receiving: deque[int] = deque()
        self.sending: list[int] = []

    @property
    def first_input(self) -> int:
        return 0 if self._leads else _RECV[self._kind]

    def after(self, index: int) -> tuple[int, int]:
        """What is sent and received after that pass."""
        sends = not (self._trails and self.actions[index].chunk == self._last_chunk)
        receives = index < len(self.actions) - 1
        if self._leads:  # It takes what the far end has just finished, for its own next chunk.
            receives &= index >= self._lag and self.actions[index - self._lag].chunk != self._last_chunk
        return _SEND[self._kind] * sends, _RECV[self._kind] * receives

    def compute(self, index: int) -> None:
        action = self.actions[index]
        if self._receiving and not (self._leads and action.chunk == self._first_chunk):
            self._stage.wait([self._receiving.popleft()])
        self._stage.compute(action)

    def launch(self, send: int, receive: int) -> None:
        earlier, self.sending = self.sending, self._stage.post(send)
        self._receiving.extend(self._stage.post(receive))
        self._stage.wait(earlier)


def _play_interleaved(stage: Stage, schedule: Schedule, actions: list[Action], overlaps: bool) -> None:
    """Even with the overlap, transfers block while the pipeline fills and drains."""
    forwards, backwards = (_Direction(stage, schedule, actions, kind) for kind in (_FORWARD, _BACKWARD))
    total = len(forwards.actions)
    warm_up = min(schedule.warm_up_forwards(stage.number), total)

    def exchange(*directions: int) -> None:
        stage.wait(stage.post(*directions))

    exchange(forwards.first_input)
    for index in range(warm_up):
        forwards.compute(index)
        turns_steady = index + 1 == warm_up < total
        exchange(*forwards.after(index), backwards.first_input * (turns_steady and not overlaps))
    if warm_up == total:
        exchange(backwards.first_input)
    elif overlaps:
        backwards.launch(0, backwards.first_input)
    for index in range(total - warm_up):
        for direction, own_index in ((forwards, warm_up + index), (backwards, index)):
            direction.compute(own_index)
            if overlaps:
                direction.launch(*direction.after(own_index))
        if not overlaps:
            exchange(*forwards.after(warm_up + index), *backwards.after(index))
    for index in range(total - warm_up, total):
        backwards.compute(index)
        exchange(*backwards.after(index))
    stage.wait(backwards.sending)
