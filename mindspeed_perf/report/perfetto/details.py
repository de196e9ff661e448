"""A detail step's layers and collectives as further slices, which nest in those of its spans."""

from __future__ import annotations

import json

import numpy as np

from mindspeed_perf.analysis.sources.figures import DETAIL_PLACE
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.perfetto.slices import LONGEST_MS, Slices
from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.details import DetailKind
from mindspeed_perf.schema.spans import LAUNCH_ONLY

_CATEGORIES = {kind.value: kind.name.lower() for kind in DetailKind}
_SUFFIXES = {DetailKind.COLLECTIVE_WAIT.value: " wait", DetailKind.LAYER_RECOMPUTE.value: " recompute"}
_COUNTS = ("microbatch", "chunk", "layer", "sequence", "bytes", "tokens", "parameters")
_ROUNDING_US = 2


class RankDetails:
    """Of one rank in one step. `spans` are the places of its spans in the timeline."""

    def __init__(self, run: StepTable, row: int, timeline: Timeline, spans: Array) -> None:
        column = int(timeline.column[spans[0]])
        log = run.launches[run.launch_of[row]].logs[timeline.ranks[column].rank]
        records = log.details(*(run.table[name][row, column] for name in DETAIL_PLACE))
        self._records, self._spans, self._timeline = records, spans, timeline
        #: By record: its JSON members.
        self.labels = [] if records is None else _labels(log, records, timeline.step)

    def slices(self, of_spans: Slices, host: Slices) -> Slices:
        """The rank's spans on that clock, followed by its details."""
        records, spans = self._records, self._spans
        assert records is not None
        clock = "host" if of_spans is host else "device"
        start_ms, length_ms = (records[f"{clock}_{name}"].astype(float) for name in ("start_ms", "ms"))
        shown = (np.abs(start_ms) < LONGEST_MS) & (length_ms >= 0) & (length_ms < LONGEST_MS)
        zero_us = np.median(
            host.start_us[spans] - 1e3 * self._timeline.spans["host_start_ms"][spans].astype(float)
        )
        edges_us = np.rint(zero_us + 1e3 * np.where(shown, [start_ms, start_ms + length_ms], 0)).astype(
            np.int64
        )
        span_edges_us = np.stack((of_spans.start_us[spans], of_spans.end_us[spans]))
        # A pass's last part is closed just after the pass itself.
        inside = np.flatnonzero((records["span"] >= 0) & (records["span"] < len(spans)))
        edges_us[1, inside] = np.minimum(edges_us[1, inside], span_edges_us[1, records["span"][inside]])
        start_us, end_us = np.hstack((span_edges_us, _snapped(edges_us, span_edges_us)))
        shown = np.append(of_spans.shown[spans], shown & of_spans.shown[spans].any())
        joined = Slices(of_spans.title, shown, start_us, end_us)
        joined.sends[: len(spans)] = of_spans.sends[spans]
        return joined


def _snapped(edges_us: Array, fixed_us: Array) -> Array:
    """Edges that only rounding sets apart become one, or a slice would stick out of the one around it."""
    fixed_us = fixed_us[:, fixed_us[1] - fixed_us[0] > 1]  # An empty span was lengthened, so as to show.
    values = np.union1d(edges_us, fixed_us)
    is_first = np.diff(values, prepend=values[0] - _ROUNDING_US - 1) > _ROUNDING_US
    cluster = np.cumsum(is_first) - 1
    fixed = np.searchsorted(values, fixed_us.ravel())
    # A start goes to the latest of the spans' edges that are near, and an end to the earliest.
    starts_us = values[is_first]
    np.maximum.at(starts_us, cluster[fixed], values[fixed])
    ends_us = starts_us.copy()
    np.minimum.at(ends_us, cluster[fixed], values[fixed])
    own = cluster[np.searchsorted(values, edges_us)]
    return np.stack((starts_us[own[0]], ends_us[own[1]]))


def _labels(log: RankLog, records: Array, step: int) -> list[bytes]:
    openings: dict[tuple[int, ...], str] = {}
    labels = []
    keys = zip(*(records[field].tolist() for field in ("name", "kind", "flags", "group")))
    for key, counts in zip(keys, records[list(_COUNTS)].tolist()):
        if key not in openings:
            openings[key] = _opening(log, step, *key)
        known = "".join(f',"{name}":{count}' for name, count in zip(_COUNTS, counts) if count >= 0)
        labels.append(f"{openings[key]}{known}}}".encode())
    return labels


def _opening(log: RankLog, step: int, name: int, kind: int, flags: int, group: int) -> str:
    category = _CATEGORIES.get(kind, "other")
    title = (log.names[name] if name < len(log.names) else category) + _SUFFIXES.get(kind, "")
    arguments = f'"step":{step}'
    if 0 <= group < len(log.groups):
        own = log.groups[group]
        title = f"{own.name} {title}" + (" launch" if flags & LAUNCH_ONLY else "")
        arguments += f',"group":{json.dumps(printable(own.name))},"group_size":{own.size}'
    return f'"name":{json.dumps(printable(title))},"cat":"{category}","args":{{{arguments}'
