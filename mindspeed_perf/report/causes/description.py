"""What each cause's wording consists of."""

from __future__ import annotations

import functools
import shlex
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.wording import ranks_text, size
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


def flags_sentence(remedy: Remedy) -> str:
    """The flags are quoted for a shell."""
    add, remove = shlex.join(remedy.flags.add), " and ".join(remedy.flags.remove)
    change = (
        f"Pass {add} in place of {remove}" if add and remove else f"Pass {add}" if add else f"Remove {remove}"
    )
    return f"{change}.{' Convert the checkpoint first.' if remedy.convert_checkpoint else ''}"


def peak_sentence(remedy: Remedy) -> str:
    """To follow another sentence. Empty without a prediction."""
    if remedy.prediction is None:
        return ""
    if remedy.prediction.peak_bytes is None:
        return " Whether it fits was not checked, as the run lacks the memory figures."
    peaks = [peak.value for peak in remedy.prediction.peak_bytes]
    return f" The predicted peak is {size(max(peaks))}, on stage {peaks.index(max(peaks))}."


def who(places: Sequence[Rank]) -> str:
    """Ranks with their hosts, and for a single rank its device."""
    where = list(hosts_of(places))
    if len(where) > _MOST_HOSTS:
        where[_MOST_HOSTS:] = ["..."]
    if len(places) == 1 and where:
        where.append(places[0].device)
    return ranks_text([place.rank for place in places]) + (f" ({', '.join(where)})" if where else "")
