"""When each message arrived. Nothing records that: it shows only in the operations that waited for it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.groups import group_ids, members_of
from mindspeed_perf.analysis.simulation.operations import SLACK_MS
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import Messages

# A wait on a transfer that is already over takes far less than this.
_BLOCKED_MS = 0.2
_MOST_EARLY_SENDS = 0.03


class Transfers(NamedTuple):
    #: By message and step.
    arrival_ms: Array
    #: Likewise: someone was waiting for it, so that its time is measured and not a bound.
    seen: Array
    #: For the receiver, and for the sender if it waits too: by message, the operation that waits, or -1.
    waiting: list[Array]


def time_transfers(messages: Messages, column: Array, start_ms: Array, end_ms: Array) -> Transfers:
    ready_ms = np.maximum(start_ms[messages.send_posted], start_ms[messages.recv_posted])
    waiting = [messages.recv_done]
    # Where the library buffers sends, a sender does not wait for its receiver.
    ended_early = (end_ms[messages.send_done] < ready_ms - SLACK_MS)[messages.send_done >= 0]
    if ended_early.sum() <= _MOST_EARLY_SENDS * ended_early.size:
        waiting.append(messages.send_done)
    # Each side's end is an upper bound on the transfer's time.
    bounds_ms = [np.where((done >= 0)[:, None], end_ms[done] - ready_ms, np.inf) for done in waiting]
    decisive = _ended_its_operation(waiting, bounds_ms, ready_ms, start_ms)

    least_ms, seen = np.full(ready_ms.shape, np.inf), np.zeros(ready_ms.shape, dtype=bool)
    for done, bound_ms, ended_it in zip(waiting, bounds_ms, decisive):
        blocked = (start_ms[done] <= ready_ms) | (end_ms[done] - start_ms[done] > _BLOCKED_MS)
        seen = np.where(bound_ms < least_ms, blocked & ended_it, seen)
        least_ms = np.minimum(least_ms, bound_ms)
    least_ms = np.maximum(least_ms, 0)

    # A transfer that nobody saw is taken to last as long as those seen on its link.
    usual_ms = np.full(len(ready_ms), float(np.median(least_ms[seen])) if seen.any() else 0.0)
    for link in members_of(group_ids(column[messages.send_posted], column[messages.recv_posted])):
        seen_ms = least_ms[link][seen[link]]
        if len(seen_ms):
            usual_ms[link] = np.median(seen_ms)
    transfer_ms = np.where(seen, least_ms, np.minimum(least_ms, usual_ms[:, None]))
    return Transfers(ready_ms + transfer_ms, seen, waiting)


def _ended_its_operation(
    waiting: list[Array], bounds_ms: list[Array], ready_ms: Array, start_ms: Array
) -> list[Array]:
    """By side, message and step. An operation with several messages shows only how long its last took.

    The likeliest is one posted just before the operation ended, then one whose two sides ended together,
    then the one posted last.
    """
    least_ms = np.minimum.reduce(bounds_ms)
    least_ms = least_ms[np.isfinite(least_ms)]
    quick_ms = 2 * np.percentile(least_ms, 25) + SLACK_MS if len(least_ms) else 0
    together = (np.abs(bounds_ms[0] - bounds_ms[-1]) <= SLACK_MS) & (len(waiting) == 2)
    longer_than_the_step = np.ptp(start_ms) + 1
    scores = [ready_ms + (2 * (ms <= quick_ms) + together) * longer_than_the_step for ms in bounds_ms]
    best = np.full(start_ms.shape, -np.inf)
    for done, score in zip(waiting, scores):
        np.maximum.at(best, done[done >= 0], score[done >= 0])
    return [score >= best[done] for done, score in zip(waiting, scores)]
