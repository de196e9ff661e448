"""What each cause's wording consists of."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

from mindspeed_perf.analysis.finding import Evidence, Finding, hosts_of
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.wording import ranks_text
from mindspeed_perf.schema.layout import Rank

_MOST_HOSTS = 4


class Description(NamedTuple):
    title: str
    evidence: str
    advice: str
    figures: Json


@functools.singledispatch
def describe(evidence: Evidence, finding: Finding[Any]) -> Description:
    raise NotImplementedError(f"the cause {evidence.cause} has no wording")


def who(places: Sequence[Rank]) -> str:
    """Ranks with their hosts, and for a single rank its device."""
    where = list(hosts_of(places))
    if len(where) > _MOST_HOSTS:
        where[_MOST_HOSTS:] = ["..."]
    if len(places) == 1 and where:
        where.append(places[0].device)
    return ranks_text([place.rank for place in places]) + (f" ({', '.join(where)})" if where else "")
