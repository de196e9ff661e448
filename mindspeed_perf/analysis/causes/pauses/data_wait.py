"""The device waits for the loader. A loader that keeps ahead of the device costs nothing, however slow."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses.cost import Pauses, costly_pauses, worst_columns
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.job_facts import microbatch_counts
from mindspeed_perf.analysis.numbers import largest, mean
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.launch_options import FlagChange
from mindspeed_perf.stacks.slow_defaults import NO_MASK_FLAG, LoaderMask, needless_mask


@dataclass(frozen=True)
class DataWait(Evidence):
    cause = "data_wait"
    #: In a step of the episode, on the rank that waits longest.
    wait_ms: float
    others_wait_less: bool
    loader_workers: int | None
    #: If it can explain the wait.
    mask: LoaderMask | None


def find(context: Context) -> list[Finding[DataWait]]:
    found = costly_pauses(context, SpanKind.DATA, context.figure("data_ms"))
    return [_finding(context, pauses) for pauses in found]


def _finding(context: Context, pauses: Pauses) -> Finding[DataWait]:
    wait_ms = mean(pauses.by_rank_ms[pauses.current], axis=0)
    places = context.places(worst_columns(wait_ms))
    others_wait_less = bool(len(places) < np.count_nonzero(wait_ms > 0))
    mask = _mask_that_explains(context, pauses, wait_ms)
    evidence = DataWait(float(largest(wait_ms)), others_wait_less, context.options.loader_workers, mask)
    remedy = Remedy(
        FlagChange(add=(NO_MASK_FLAG,) if mask else ()),
        hosts_to_check=hosts_of(places) if others_wait_less and not mask else (),
    )
    return pauses.finding(evidence, places, remedy)


def _mask_that_explains(context: Context, pauses: Pauses, wait_ms: Array) -> LoaderMask | None:
    """A mask costs the same in every step and on every replica. `wait_ms` is by column."""
    mask = needless_mask(context.options)
    if mask is None or pauses.episode.pattern is not Pattern.THROUGHOUT:
        return None
    by_replica_ms = by_group(np.maximum, context.replica_of, np.nan_to_num(wait_ms))
    microbatches = mean(microbatch_counts(context.run, pauses.episode.rows[pauses.current]))
    is_everywhere = len(worst_columns(by_replica_ms)) > len(by_replica_ms) / 2
    return mask if is_everywhere and by_replica_ms.max() <= microbatches * mask.most_loading_ms else None
