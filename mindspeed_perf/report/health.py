"""Which ranks ran out of memory, failed or stopped, and where, in words."""

from __future__ import annotations

from typing import Sequence

from mindspeed_perf.analysis.health import Health, OutOfMemory, Position, RankGroup
from mindspeed_perf.analysis.sources.records import OpenSpan
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import duration, gibibytes, ranks_text

_MOST_GROUPS = 6
_MOST_HOSTS = 3
_NO_SPAN = "no timed span"


def trouble(health: Health) -> list[str]:
    lines = [_out_of_memory_text(event) for event in health.out_of_memory[-_MOST_GROUPS:]]
    for index, group in enumerate(health.groups[:_MOST_GROUPS]):
        lines.append(_group_text(group))
        if index == 0 and group.stack:
            lines.append("".join(group.stack).rstrip())
    unlisted = len(health.groups) - _MOST_GROUPS
    if unlisted > 0:
        lines.append(f"--json lists {counted(unlisted, 'more group')} of ranks.")
    return lines


def position_text(position: Position) -> str:
    if position.open_spans:
        return spans_text(position.open_spans)
    return "set-up" if position.step is None else _NO_SPAN


def spans_text(spans: Sequence[OpenSpan]) -> str:
    return " > ".join(map(_span_text, spans))


def _span_text(span: OpenSpan) -> str:
    if span.microbatch is None:
        return span.name
    chunk = "" if span.chunk is None else f", chunk {span.chunk}"
    return f"{span.name} (microbatch {span.microbatch}{chunk})"


def _out_of_memory_text(event: OutOfMemory) -> str:
    step = "" if event.step is None else f" in step {event.step}"
    allocated = gibibytes(event.memory.get("allocated_bytes"))
    reserved = gibibytes(event.memory.get("reserved_bytes"))
    return (
        f"Rank {event.rank} ran out of memory{step}, in {spans_text(event.open_spans) or _NO_SPAN}: "
        f"{allocated} allocated, {reserved} reserved, microbatches in flight: {event.microbatches_in_flight}."
    )


def _group_text(group: RankGroup) -> str:
    position = group.position
    hosts = group.hosts if len(group.hosts) <= _MOST_HOSTS else [*group.hosts[:_MOST_HOSTS], "..."]
    who = f"{ranks_text(group.ranks).capitalize()} ({', '.join(hosts)})"
    what = f"failed with {position.error}" if position.error else position.state
    step = "" if position.step is None else f" in step {position.step}"
    quiet = f", with no progress for {duration(group.quiet_s)}" if group.stack else ""
    differs = " This differs from the rest: look here first." if group.differs else ""
    return f"{who} {what}{step}, in {position_text(position)}{quiet}.{differs}"
