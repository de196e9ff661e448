"""When each message arrived. Nothing records that: it shows only in the operations that waited for it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.groups import group_ids, members_of
from mindspeed_perf.analysis.numbers import plain_median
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
    ready_ms = np.maximum(_rows(start_ms, messages.send_posted), _rows(start_ms, messages.recv_posted))
    waiting = [messages.recv_done]
    # Where the library buffers sends, a sender does not wait for its receiver.
    ended_early = (_rows(end_ms, messages.send_done) < ready_ms - SLACK_MS)[messages.send_done >= 0]
    if ended_early.sum() <= _MOST_EARLY_SENDS * ended_early.size:
        waiting.append(messages.send_done)
    # Each side's end is an upper bound on the transfer's time.
    bounds_ms, blocked = [], []
    for done in waiting:
        began_ms, ended_ms = _rows(start_ms, done), _rows(end_ms, done)
        blocked.append((began_ms <= ready_ms) | (ended_ms - began_ms > _BLOCKED_MS))
        bounds_ms.append(ended_ms - ready_ms)
        bounds_ms[-1][done < 0] = np.inf
    decisive = _ended_its_operation(waiting, bounds_ms, ready_ms, start_ms)

    least_ms, seen = np.full(ready_ms.shape, np.inf), np.zeros(ready_ms.shape, dtype=bool)
    for was_blocked, bound_ms, ended_it in zip(blocked, bounds_ms, decisive):
        np.copyto(seen, was_blocked & ended_it, where=bound_ms < least_ms)
        np.minimum(least_ms, bound_ms, out=least_ms)
    np.maximum(least_ms, 0, out=least_ms)

    # A transfer that nobody saw is taken to last as long as those seen on its link.
    usual_ms, unseen_links = np.zeros(len(ready_ms)), []
    for link in members_of(group_ids(column[messages.send_posted], column[messages.recv_posted])):
        seen_ms = _rows(least_ms, link)[_rows(seen, link)]
        if len(seen_ms):
            usual_ms[link] = plain_median(seen_ms)
        else:
            unseen_links.append(link)
    if unseen_links and seen.any():
        usual_ms[np.concatenate(unseen_links)] = np.median(least_ms[seen])
    transfer_ms = np.where(seen, least_ms, np.minimum(least_ms, usual_ms[:, None]))
    return Transfers(ready_ms + transfer_ms, seen, waiting)


def _rows(values: Array, indices: Array) -> Array:
    """Several times quicker than indexing, for short rows."""
    return np.asarray(values.take(indices, axis=0))


def _ended_its_operation(
    waiting: list[Array], bounds_ms: list[Array], ready_ms: Array, start_ms: Array
) -> list[Array]:
    """By side, message and step. An operation with several messages shows only how long its last took.

    The likeliest is one posted just before the operation ended, then one whose two sides ended together,
    then the one posted last.
    """
    least_ms = np.minimum(bounds_ms[0], bounds_ms[-1])
    least_ms = least_ms[np.isfinite(least_ms)]
    quick_ms = 2 * np.percentile(least_ms, 25) + SLACK_MS if len(least_ms) else 0
    together = (np.abs(bounds_ms[0] - bounds_ms[-1]) <= SLACK_MS) & (len(waiting) == 2)
    longer_than_the_step = np.ptp(start_ms) + 1
    scores = [ready_ms + (2 * (ms <= quick_ms) + together) * longer_than_the_step for ms in bounds_ms]
    # The last row takes those that nobody waited for.
    steps = start_ms.shape[1]
    best = np.full((len(start_ms) + 1, steps), -np.inf)
    for done, score in zip(waiting, scores):
        cells = (done % len(best) * steps)[:, None] + np.arange(steps)
        np.maximum.at(best.reshape(-1), cells.ravel(), score.ravel())  # Far quicker in one dimension.
    return [score >= _rows(best, done) for done, score in zip(waiting, scores)]
