"""Turns a finished step into its line of figures and its packed spans. Runs on the writer's thread."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from mindspeed_perf.runtime.timing.span import Span, Totals
from mindspeed_perf.schema.spans import KIND_KEYS, SPAN, SpanKind, Trait

# Looking a member up on its enum takes as long as the rest of a comparison.
FORWARD, BACKWARD, LOSS = SpanKind.FORWARD, SpanKind.BACKWARD, SpanKind.LOSS
_EXCLUSIVE, _COMPUTE, _PHASES = (
    frozenset(SpanKind.having(trait)) for trait in (Trait.EXCLUSIVE, Trait.COMPUTE, Trait.PHASE)
)
_INSIDE_A_GRAPH = sorted({LOSS, *_EXCLUSIVE} - {SpanKind.DATA, SpanKind.OPTIMIZER, SpanKind.PARAM_GATHER})
# How far two crystals may disagree.
_DRIFT = 1e-4
_MOST_NAMES = 4096


class Step:
    """What the training thread knows of one step. It lasts until the next one begins."""

    span: Span
    #: The last of its spans to be read, which is its own if that got events.
    last_span: Span

    def __init__(self, number: int, chunks: int, reads_no_data: bool, asynchronous: bool) -> None:
        self.number = number
        #: The number of model chunks; zero if the schedule's order of backwards is not known.
        self.chunks = chunks
        #: If true, a step with no data span waited 0 ms. If false, its wait is unknown.
        self.reads_no_data = reads_no_data
        #: Whether the device runs behind the host, so that the host's clock says nothing about it.
        self.asynchronous = asynchronous
        self.spans: list[Span] = []
        #: Written as they are.
        self.facts: dict[str, Any] = {}
        self.loss: Any = None
        self.own_cost_s = 0.0


def number_microbatches(spans: list[Span], chunks: int) -> tuple[list[int], list[int]]:
    """Each span's chunk and microbatch, or -1. The timers tell neither; their order does."""
    span_chunks, microbatches = [-1] * len(spans), [-1] * len(spans)
    forward_chunks: list[int] = []
    backwards = 0
    forwards_of: dict[int, int] = defaultdict(int)
    backwards_of: dict[int, int] = defaultdict(int)
    for index, span in enumerate(spans):
        kind, chunk = span.watch.kind, span.chunk
        if kind is FORWARD:
            chunk = 0 if chunks == 1 else chunk
            forward_chunks.append(chunk)
            counts = forwards_of
        elif kind is BACKWARD:
            # The backwards follow the forwards' table, with the chunks reversed.
            known = chunks and backwards < len(forward_chunks) and forward_chunks[backwards] >= 0
            chunk = chunks - 1 - forward_chunks[backwards] if known else -1
            backwards += 1
            counts = backwards_of
        else:
            if chunk >= 0:  # Inside a forward, which has yet to end.
                span_chunks[index], microbatches[index] = chunk, forwards_of[chunk]
            continue
        if chunk >= 0:
            span_chunks[index] = chunk
            microbatches[index] = count = counts[chunk]
            counts[chunk] = count + 1
    return span_chunks, microbatches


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
        pack, name_ids, nan = SPAN.pack, self._name_ids, math.nan
        number = step.number & 0xFFFFFFFF
        for span, chunk, microbatch in zip(step.spans, *number_microbatches(step.spans, step.chunks)):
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
                if kind in _COMPUTE:
                    # Not min and max, whose calls cost more than the rest of this branch.
                    if start_ms < first_ms:
                        first_ms = start_ms
                    if start_ms + length_ms > last_ms:
                        last_ms = start_ms + length_ms
                    if kind is FORWARD:
                        forwards += 1
                        tokens[chunk] += nan if span.detail < 0 else span.detail
            elif kind is LOSS:
                device_sums[kind] += length_ms
            elif kind in _PHASES:
                device_sums[kind] += length_ms if length_ms >= 0 else host_ms
        _blank_what_was_not_seen(step, device_sums)
        if step.facts.get("graph") and step.chunks == 1:
            tokens[0] = sum(
                s.detail if s.detail >= 0 else nan for s in step.spans if s.watch.kind == SpanKind.DATA
            )
            tokens[0] = tokens[0] or nan
        paused_ms = device_sums.get(SpanKind.EVALUATE, 0.0) + device_sums.get(SpanKind.CHECKPOINT, 0.0)
        step_ms = step.span.elapsed_ms - paused_ms
        if step.facts.get("last"):  # No next step marks its end, and the job's teardown is no part of it.
            if step.facts.get("graph"):  # Its replay has no forwards or backwards to end with.
                last_ms = lag_ms + max((span.device_end_ms or 0.0 for span in step.spans), default=0.0)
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
            "device_ms": {KIND_KEYS[kind]: _rounded(ms) for kind, ms in device_sums.items()},
            "host_ms": {
                KIND_KEYS[kind]: round(ms, 3) for kind, ms in host_sums.items() if kind != SpanKind.OTHER
            },
        }
        if step.facts.get("truncated"):
            line.update(pipeline_ms=None, microbatches=None, tokens=None, host_ms={})
        return line, b"".join(packed)

    def _new_name(self, watch: Totals) -> int:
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


def _blank_what_was_not_seen(step: Step, device_sums: dict[int, float]) -> None:
    """A kind that is absent reads as zero, so one that may have happened unseen is written as null."""
    if not step.reads_no_data:
        device_sums.setdefault(SpanKind.DATA, math.nan)
    if step.facts.get("graph"):
        device_sums.update(dict.fromkeys(_INSIDE_A_GRAPH, math.nan))
    if step.facts.get("truncated"):
        device_sums.update(dict.fromkeys(_EXCLUSIVE, math.nan))


def _rounded(ms: float) -> float | None:
    return round(ms, 3) if math.isfinite(ms) else None
