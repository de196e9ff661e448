"""What each cause's wording consists of."""

from __future__ import annotations

import functools
import shlex
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mindspeed_perf.analysis.finding import Evidence, Finding, hosts_of
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.wording import ranks_text
from mindspeed_perf.schema.layout import Rank

_MOST_HOSTS = 4
#: Stands for the run directory in a command, so that JSON stays the same wherever a run is copied.
RUN = "RUN"


class Description(NamedTuple):
    title: str
    evidence: str
    advice: str
    figures: Json
    #: If the advice ends in a command that takes RUN.
    run_folder: Path | None = None

    @property
    def advice_to_copy(self) -> str:
        if self.run_folder is None:
            return self.advice
        before, _, after = self.advice.rpartition(RUN)
        folder = str(self.run_folder)
        return before + shlex.quote(f"./{folder}" if folder.startswith("-") else folder) + after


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
