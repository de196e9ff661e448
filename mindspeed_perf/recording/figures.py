"""Turns a finished step into its line of figures and its packed spans. Runs on the writer's thread."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Iterable, Iterator

from mindspeed_perf import run_format as rf
from mindspeed_perf.timing.stopwatch import Span, Stopwatch

# Where these nest, the inner one's time is taken out of the outer one's.
_EXCLUSIVE = frozenset(
    (
        *(rf.FORWARD, rf.BACKWARD, rf.DATA, rf.OPTIMIZER),
        *(rf.P2P, rf.P2P_WAIT, rf.GRAD_SYNC, rf.SHARED_GRAD_SYNC, rf.PARAM_GATHER, rf.PARAM_WAIT),
    )
)
# How far two crystals may disagree.
_DRIFT = 1e-4
_MOST_NAMES = 4096


class Step:
    """What the training thread knows of one step. It lasts until the next one begins."""

    def __init__(self, number: int, span: Span) -> None:
        self.number = number
        self.span = span
        self.spans: list[Span] = []
        #: Written as they are.
        self.facts: dict[str, Any] = {}
        self.loss: Any = None
        self.own_cost_s = 0.0
        #: Whether the device runs behind the host, so that the host's clock says nothing about it.
        self.asynchronous = False
        #: The number of model chunks; zero if the schedule's order of backwards is not known.
        self.chunks = 1


def numbered(spans: Iterable[Span], chunks: int) -> Iterator[tuple[Span, int, int]]:
    """Each span with its chunk and microbatch. The timers tell neither; their order does."""
    forward_chunks: list[int] = []
    backwards = 0
    forwards_of: dict[int, int] = defaultdict(int)
    backwards_of: dict[int, int] = defaultdict(int)
    for span in spans:
        kind, chunk = span.watch.kind, span.chunk
        if kind == rf.FORWARD:
            chunk = 0 if chunks == 1 else chunk
            forward_chunks.append(chunk)
            counts = forwards_of
        elif kind == rf.BACKWARD:
            # The backwards follow the forwards' table, with the chunks reversed.
            known = chunks and backwards < len(forward_chunks) and forward_chunks[backwards] >= 0
            chunk = chunks - 1 - forward_chunks[backwards] if known else -1
            backwards += 1
            counts = backwards_of
        elif chunk < 0:
            yield span, -1, -1
            continue
        else:  # Inside a forward, which has yet to end.
            yield span, chunk, forwards_of[chunk]
            continue
        yield span, chunk, counts[chunk] if chunk >= 0 else -1
        counts[chunk] += 1


class Encoder:
    def __init__(self, epoch_s: float) -> None:
        self._epoch_s = epoch_s
        self.names = ["(other)"]
        self._name_ids: dict[str, int] = {}
        # How far behind the host the device was, at the least, when the next step began.
        self._carried: tuple[int, float] = (-1, 0.0)

    def encode(self, step: Step) -> tuple[dict[str, Any], bytes]:
        origin_s = step.span.host_start_s
        lag_ms = self._device_lag_ms(step)
        device_sums: dict[int, float] = defaultdict(float)
        host_sums: dict[int, float] = defaultdict(float)
        inner: list[tuple[int, float]] = []
        tokens: dict[int, float] = defaultdict(float)
        first_ms, last_ms = math.inf, -math.inf
        packed = []
        forwards = 0
        pack, name_ids, nan = rf.SPAN.pack, self._name_ids, math.nan
        number = step.number & 0xFFFFFFFF
        for span, chunk, microbatch in numbered(step.spans, step.chunks):
            if span.captured:
                continue
            watch = span.watch
            kind = watch.kind
            host_start_ms = (span.host_start_s - origin_s) * 1e3
            host_ms = (span.host_end_s - span.host_start_s) * 1e3
            if not step.asynchronous:
                start_ms, length_ms = host_start_ms, host_ms
            elif span.device_ms is None:
                start_ms = length_ms = nan
            else:
                length_ms = span.device_ms
                start_ms = nan if span.device_end_ms is None else lag_ms + span.device_end_ms - length_ms
            name = name_ids.get(watch.name) or self._new_name(watch)
            packed.append(
                pack(
                    number,
                    name,
                    kind,
                    chunk if chunk < 128 else -1,
                    span.flags,
                    microbatch if microbatch < 32768 else -1,
                    host_start_ms,
                    host_ms,
                    start_ms,
                    length_ms,
                    span.detail,
                )
            )
            host_sums[kind] += host_ms
            if kind in _EXCLUSIVE:
                own_ms = length_ms
                # Spans come in the order of their ends, so the ones inside this one are on top.
                while inner and inner[-1][0] > span.order:
                    own_ms -= inner.pop()[1]
                inner.append((span.order, length_ms))
                device_sums[kind] += own_ms
                if kind <= rf.BACKWARD:
                    # Not min and max, whose calls cost more than the rest of this branch.
                    if start_ms < first_ms:
                        first_ms = start_ms
                    if start_ms + length_ms > last_ms:
                        last_ms = start_ms + length_ms
                    if kind == rf.FORWARD:
                        forwards += 1
                        tokens[chunk] += nan if span.detail < 0 else span.detail
            elif kind == rf.LOSS:
                device_sums[kind] += length_ms
            elif kind >= rf.EVALUATE:
                device_sums[kind] += length_ms if length_ms >= 0 else host_ms
        paused_ms = device_sums.get(rf.EVALUATE, 0.0) + device_sums.get(rf.CHECKPOINT, 0.0)
        step_ms = step.span.elapsed_ms - paused_ms
        if step.facts.get("last"):  # No next step marks its end, and the job's teardown is no part of it.
            step_ms = max(step.facts.get("train_ms", step_ms), last_ms if last_ms > 0 else 0.0)
        counted = [int(count) for count in tokens.values() if count >= 0]
        line = {
            "type": "step",
            "step": step.number,
            "start_s": round(self._epoch_s + origin_s, 6),
            "step_ms": _rounded(step_ms),
            "pipeline_ms": _rounded(last_ms - first_ms),
            "loss": step.loss if step.loss is None or math.isfinite(step.loss) else repr(step.loss),
            "microbatches": forwards // step.chunks if forwards and step.chunks else None,
            "tokens": max(counted, default=None),
            **step.facts,
            "device_ms": {rf.KINDS[kind]: _rounded(ms) for kind, ms in device_sums.items()},
            "host_ms": {rf.KINDS[kind]: round(ms, 3) for kind, ms in host_sums.items() if kind != rf.OTHER},
        }
        return line, b"".join(packed)

    def _new_name(self, watch: Stopwatch) -> int:
        if len(self.names) >= _MOST_NAMES:
            return 0
        self._name_ids[watch.name] = len(self.names)
        self.names.append(str(watch.name))
        return len(self.names) - 1

    def _device_lag_ms(self, step: Step) -> float:
        """How long after the host the device began the step, found without ever synchronising.

        No event happens before the host asks for it, and one that finds the device idle happens at
        once. So the lag is the least that puts every event after its request.
        """
        if not step.asynchronous:
            return 0.0
        origin_s = step.span.host_start_s
        lag_ms = self._carried[1] if self._carried[0] == step.number else 0.0
        for span in step.spans:
            if span.device_end_ms is not None:
                ahead_ms = (span.host_end_s - origin_s) * 1e3 - span.device_end_ms
                if ahead_ms > lag_ms:
                    lag_ms = ahead_ms
        if step.span.device_ms is not None:
            host_ms = (step.span.host_end_s - origin_s) * 1e3
            self._carried = (step.number + 1, max(0.0, lag_ms + step.span.device_ms * (1 - _DRIFT) - host_ms))
        return lag_ms


def _rounded(ms: float) -> float | None:
    return round(ms, 3) if math.isfinite(ms) else None
