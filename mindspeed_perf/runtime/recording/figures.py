"""Turns a finished step into its figures and its packed spans. Runs on the writer's thread."""

from __future__ import annotations

import math
from collections import defaultdict

from mindspeed_perf.runtime.recording.records import Numbering, pack_details
from mindspeed_perf.runtime.recording.sink import FinishedStep
from mindspeed_perf.runtime.recording.step import Step, number_microbatches
from mindspeed_perf.schema.details import Group
from mindspeed_perf.schema.spans import KIND_KEYS, SPAN, SpanKind, Trait
from mindspeed_perf.schema.step_figures import TimerSum

# Looking a member up on its enum takes as long as the rest of a comparison.
FORWARD, LOSS, USER = SpanKind.FORWARD, SpanKind.LOSS, SpanKind.USER
_EXCLUSIVE, _COMPUTE, _PHASES = (
    frozenset(SpanKind.having(trait)) for trait in (Trait.EXCLUSIVE, Trait.COMPUTE, Trait.PHASE)
)
_INSIDE_A_GRAPH = sorted({LOSS, *_EXCLUSIVE} - {SpanKind.DATA, SpanKind.OPTIMIZER, SpanKind.PARAM_GATHER})
# How far two crystals may disagree.
_DRIFT = 1e-4
# A line is never deleted, and a job may make a timer for each of its samples.
MOST_TIMERS_PER_STEP = 32
_LONGEST_TIMER_NAME = 100


class Encoder:
    def __init__(self, epoch_s: float) -> None:
        self._epoch_s = epoch_s
        self._names = Numbering(["(other)"], beyond_limit=0)
        self._groups: Numbering[Group] = Numbering([], beyond_limit=-1)
        # How far behind the host the device was, at the least, when the next step began.
        self._carried: tuple[int, float] = (-1, 0.0)

    def encode(self, step: Step) -> FinishedStep:
        origin_s = step.span.host_start_s
        lag_ms = self._device_lag_ms(step)
        device_sums: dict[int, float] = defaultdict(float)
        host_sums: dict[int, float] = defaultdict(float)
        inner: list[tuple[int, float]] = []
        tokens: dict[int, float] = defaultdict(float)
        timers: dict[str, list[tuple[float, float]]] = defaultdict(list)
        first_ms, last_ms = math.inf, -math.inf
        packed = []
        forwards = 0
        pack, name_ids, nan = SPAN.pack, self._names.numbers, math.nan
        number = step.number & 0xFFFFFFFF
        places = number_microbatches(step.spans, step.chunks)
        for span, chunk, microbatch in zip(step.spans, *places):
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
            name = name_ids.get(watch.name) or self._names.number_of(str(watch.name))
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
            elif kind is USER:
                timers[watch.name].append((host_ms, length_ms))
        _blank_what_was_not_seen(step, device_sums)
        figures = step.figures
        figures.start_s = round(self._epoch_s + origin_s, 6)
        figures.step_ms = _rounded(_step_ms(step, device_sums, last_ms, lag_ms))
        figures.loss = step.loss
        figures.device_ms = {KIND_KEYS[kind]: _rounded(ms) for kind, ms in device_sums.items()}
        if figures.truncated:
            figures.microbatches = None
        else:
            figures.pipeline_ms = _rounded(last_ms - first_ms)
            if figures.microbatches is None and forwards and step.chunks:
                figures.microbatches = forwards // step.chunks
            figures.tokens = _tokens(step, tokens)
            host_sums.pop(SpanKind.OTHER, None)
            figures.host_ms = {KIND_KEYS[kind]: round(ms, 3) for kind, ms in host_sums.items()}
            if timers:
                figures.timers, figures.timers_left_out = _longest_timers(timers)
        details = pack_details(step, lag_ms, places, self._names, self._groups) if step.details else b""
        return FinishedStep(figures, b"".join(packed), details, self._names.items, self._groups.items)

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


def _step_ms(step: Step, device_sums: dict[int, float], compute_end_ms: float, lag_ms: float) -> float:
    figures = step.figures
    step_ms = step.span.elapsed_ms - sum(device_sums.get(kind, 0.0) for kind in _PHASES)
    if not figures.last:
        return step_ms
    # No next step marks its end, and the job's teardown is no part of it.
    if figures.graph:  # Its replay has no forwards or backwards to end with.
        compute_end_ms = lag_ms + max((span.device_end_ms or 0.0 for span in step.spans), default=0.0)
    return max(step_ms if figures.train_ms is None else figures.train_ms, compute_end_ms, 0.0)


def _tokens(step: Step, by_chunk: dict[int, float]) -> int | None:
    if step.figures.graph and step.chunks == 1:  # A replay has no forwards, but its batches are still read.
        batches = [span.detail for span in step.spans if span.watch.kind is SpanKind.DATA]
        return (sum(batches) or None) if all(count >= 0 for count in batches) else None
    return max((int(count) for count in by_chunk.values() if count >= 0), default=None)


def _longest_timers(lengths_ms: dict[str, list[tuple[float, float]]]) -> tuple[dict[str, TimerSum], int]:
    """From each span's length on the host and on the device. Also says how many timers are left out."""
    sums = {}
    for name, lengths in lengths_ms.items():
        if len(str(name)) <= _LONGEST_TIMER_NAME:
            host_ms, device_ms = map(sum, zip(*lengths))
            sums[str(name)] = TimerSum(len(lengths), round(host_ms, 3), _rounded(device_ms))
    by_length = sorted(sums, key=lambda name: -max(sums[name].host_ms, sums[name].device_ms or 0.0))
    kept = {name: sums[name] for name in by_length[:MOST_TIMERS_PER_STEP]}
    return kept, len(lengths_ms) - len(kept)


def _blank_what_was_not_seen(step: Step, device_sums: dict[int, float]) -> None:
    """A kind that is absent reads as zero, so one that may have happened unseen is written as null."""
    if not step.reads_no_data:
        device_sums.setdefault(SpanKind.DATA, math.nan)
    if step.figures.graph:
        device_sums.update(dict.fromkeys(_INSIDE_A_GRAPH, math.nan))
    if step.figures.truncated:
        device_sums.update(dict.fromkeys(_EXCLUSIVE, math.nan))


def _rounded(ms: float) -> float | None:
    return round(ms, 3) if math.isfinite(ms) else None
