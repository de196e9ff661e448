"""Plain lines for a log: some when the job's state changes, and one for new progress."""

from __future__ import annotations

import math
import time
from typing import Hashable

from mindspeed_perf.analysis.live.snapshot import Snapshot
from mindspeed_perf.report.watch import texts
from mindspeed_perf.report.wording import MISSING, milliseconds, percent

# While nothing else changes, progress lines thin out, so that a month's log stays readable.
_PAUSE_SHARE_OF_QUIET_TIME = 0.05
_LONGEST_PAUSE_S = 60.0
_SLOWEST_RANKS = 3


class PlainLines:
    def __init__(self) -> None:
        self._state: Hashable = None
        self._progress: Hashable = None
        self._changed_s = self._printed_s = -math.inf

    def update(self, snapshot: Snapshot) -> None:
        now_s, lines = time.monotonic(), []
        # A step's figures still move as the other ranks' records arrive, so only its number counts.
        state, progress = _state_of(snapshot), (snapshot.phase, texts.step_text(snapshot))
        if has_changed := state != self._state:
            self._state, self._changed_s = state, now_s
            lines += _state_lines(snapshot)
        pause_s = min((now_s - self._changed_s) * _PAUSE_SHARE_OF_QUIET_TIME, _LONGEST_PAUSE_S)
        is_due = progress != self._progress and now_s - self._printed_s >= pause_s
        if snapshot.summary is not None and (has_changed or is_due):
            self._progress, self._printed_s = progress, now_s
            lines.append(_progress_line(snapshot))
        stamp = texts.now_text()
        try:
            print("".join(f"{stamp} {texts.one_line(line)}\n" for line in lines), end="", flush=True)
        except BrokenPipeError:
            raise
        except OSError:  # The log's disk is full or away. That is when alerts are needed.
            pass


def _state_of(snapshot: Snapshot) -> Hashable:
    """Without the figures, which move at every step."""
    if snapshot.summary is None or snapshot.diagnosis is None:
        return snapshot.phase, snapshot.problem
    health = snapshot.summary.health
    return (
        snapshot.verdict,
        health.state,
        snapshot.summary.job.launches,
        health.suspects and tuple(health.suspects.ranks),
        frozenset((one.cause, *one.ranks) for one in snapshot.diagnosis.findings if one.continues),
    )


def _state_lines(snapshot: Snapshot) -> list[str]:
    lines = [f"{snapshot.verdict.state.name}: {texts.verdict_sentence(snapshot)}"]
    if snapshot.summary is not None:
        lines.append(f"  {texts.job_text(snapshot.summary)}")
    lines += [f"  {line}" for line in texts.trouble_lines(snapshot)]
    for number, finding in enumerate(texts.current_findings(snapshot), 1):
        lines.append(f"  {number}. {finding.title}, {finding.gain}. {finding.evidence} {finding.advice}")
    return lines


def _progress_line(snapshot: Snapshot) -> str:
    last = snapshot.last_step
    figures = [
        ("step", texts.step_text(snapshot)),
        ("step time", milliseconds(last.step_ms if last else None)),
        ("loss", _loss(snapshot)),
        ("throughput", texts.throughput_text(snapshot)),
        ("MFU", percent(snapshot.mfu_fraction)),
        ("goodput", percent(snapshot.goodput_fraction)),
        ("time left", texts.long_duration(snapshot.time_left_s)),
        ("memory headroom", texts.headroom_text(snapshot)),
        ("slowest", ", ".join(texts.slowest_rank_texts(snapshot)[:_SLOWEST_RANKS]) or MISSING),
    ]
    known = [f"{label} {text}" for label, text in figures if text != MISSING]
    return " | ".join([snapshot.verdict.state.value, texts.phase_text(snapshot), *known])


def _loss(snapshot: Snapshot) -> str:
    losses = [step.loss for step in snapshot.history]
    if any(loss is not None for loss in losses) and losses[-1] is None:
        return "NaN, infinite or not recorded"
    return texts.loss_text(losses[-1] if losses else None)
