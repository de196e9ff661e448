"""The order in which a stage works under each of Megatron's schedules."""

from collections import Counter, deque, namedtuple

from mindspeed_perf.schema.spans import RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV

Compute = namedtuple("Compute", "forward chunk microbatch")
#: `messages` and `message` are pairs of a direction and the count of earlier ones in that direction.
Transfer = namedtuple("Transfer", "name messages blocking")
Wait = namedtuple("Wait", "message")

_FORWARDS, _BACKWARDS = "forward-send-forward-recv", "backward-send-backward-recv"
_BOTH = "forward-backward-send-forward-backward-recv"


class _Mailbox:
    def __init__(self):
        self._counts = Counter()

    def post(self, name, directions, blocking=True):
        messages = [(direction, self._counts[direction]) for direction in directions if direction]
        self._counts.update(direction for direction, _ in messages)
        return Transfer(name, messages, blocking)


def operations(job, stage):
    return list((_plain if job.chunks == 1 else _interleaved)(job, stage))


def _plain(job, stage):
    """1F1B, which on a single stage is the schedule without a pipeline."""
    mailbox, total = _Mailbox(), job.microbatches
    has_prev, has_next = stage > 0, stage < job.stages - 1
    warm_up = min(job.stages - stage - 1, total)

    def exchange(has_peer, name, *directions):
        return [mailbox.post(name, directions)] if has_peer else []

    for microbatch in range(warm_up):
        yield from exchange(has_prev, "forward-recv", RECV_PREV)
        yield Compute(True, 0, microbatch)
        yield from exchange(has_next, "forward-send", SEND_NEXT)
    if warm_up < total:
        yield from exchange(has_prev, "forward-recv", RECV_PREV)
    for microbatch in range(warm_up, total):
        yield Compute(True, 0, microbatch)
        yield from exchange(has_next, "forward-send-backward-recv", SEND_NEXT, RECV_NEXT)
        yield Compute(False, 0, microbatch - warm_up)
        if microbatch < total - 1:
            yield from exchange(has_prev, "backward-send-forward-recv", SEND_PREV, RECV_PREV)
        else:
            yield from exchange(has_prev, "backward-send", SEND_PREV)
    for microbatch in range(total - warm_up, total):
        yield from exchange(has_next, "backward-recv", RECV_NEXT)
        yield Compute(False, 0, microbatch)
        yield from exchange(has_prev, "backward-send", SEND_PREV)


class _Pass:
    """The forwards or the backwards of an interleaved stage; each is the other's mirror image."""

    def __init__(self, job, stage, mailbox, forward):
        self._job, self._mailbox, self._forward = job, mailbox, forward
        self._depth = stage if forward else job.stages - 1 - stage
        self._name = _FORWARDS if forward else _BACKWARDS
        self._send, self._recv = (SEND_NEXT, RECV_PREV) if forward else (SEND_PREV, RECV_NEXT)
        self._sending, self._receiving = None, deque()

    def _lap(self, k):
        return k // self._job.stages % self._job.chunks

    def compute(self, k):
        stages, chunks = self._job.stages, self._job.chunks
        chunk = self._lap(k) if self._forward else chunks - 1 - self._lap(k)
        return Compute(self._forward, chunk, k // (stages * chunks) * stages + k % stages)

    def directions_after(self, k):
        last_stage, last_lap = self._job.stages - 1, self._job.chunks - 1
        sends = not (self._depth == last_stage and self._lap(k) == last_lap)
        receives = k < self._job.microbatches * self._job.chunks - 1
        if self._depth == 0:  # It takes what the far end has just finished, for its next lap.
            receives = receives and k >= last_stage and self._lap(k - last_stage) != last_lap
        return [self._send * sends, self._recv * receives]

    def exchange(self, k):
        return self._mailbox.post(self._name, self.directions_after(k))

    def launch(self, directions):
        transfer = self._mailbox.post(self._name, directions, blocking=not any(directions))
        yield transfer
        yield from self.finish_sending()
        for message in transfer.messages:
            if message[0] == self._send:
                self._sending = message
            else:
                self._receiving.append(message)

    def finish_sending(self):
        if self._sending:
            yield Wait(self._sending)
        self._sending = None

    def await_input(self, k):
        if self._receiving and (self._depth or self._lap(k)):
            yield Wait(self._receiving.popleft())


def _interleaved(job, stage):
    mailbox, total = _Mailbox(), job.microbatches * job.chunks
    forwards, backwards = (_Pass(job, stage, mailbox, forward) for forward in (True, False))
    warm_up = min((job.stages - stage - 1) * 2 + (job.chunks - 1) * job.stages, total)
    first_gradient = [RECV_NEXT * (stage < job.stages - 1)]

    if stage:
        yield mailbox.post("forward-recv", [RECV_PREV])
    for k in range(warm_up):
        yield forwards.compute(k)
        steady_next = k == warm_up - 1 and warm_up < total
        if steady_next and not job.overlap_p2p:
            yield mailbox.post(_BOTH, forwards.directions_after(k) + first_gradient)
        else:
            yield forwards.exchange(k)
            if steady_next:
                yield from backwards.launch(first_gradient)
    for k in range(total - warm_up):
        if job.overlap_p2p:
            for side, index in ((forwards, k + warm_up), (backwards, k)):
                yield from side.await_input(index)
                yield side.compute(index)
                yield from side.launch(side.directions_after(index))
        else:
            yield forwards.compute(k + warm_up)
            yield backwards.compute(k)
            yield mailbox.post(_BOTH, forwards.directions_after(k + warm_up) + backwards.directions_after(k))
    if warm_up == total and any(first_gradient):
        yield mailbox.post("backward-recv", first_gradient)
    for k in range(total - warm_up, total):
        yield from backwards.await_input(k)
        yield backwards.compute(k)
        yield backwards.exchange(k)
    yield from backwards.finish_sending()
