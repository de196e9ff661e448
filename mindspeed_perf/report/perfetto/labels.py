"""The JSON members that a span's device and host slices share. Each distinct part is worded once."""

from __future__ import annotations

import json

import numpy as np

from mindspeed_perf.analysis.groups import group_ids
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.spans import describe_span


class Labels:
    def __init__(self) -> None:
        #: The text before and after the step's number, by all that it depends on.
        self._around_step: dict[tuple[object, ...], tuple[bytes, bytes]] = {}

    def of(self, timeline: Timeline) -> tuple[Array, Array]:
        """By span: the first part of the text, and the rest."""
        spans = timeline.spans
        keys, opening_of = _distinct(timeline.column, spans["name"], spans["kind"], spans["flags"])
        openings = np.array([self._opening(timeline, *key) for key in keys], dtype=object)
        keys, ending_of = _distinct(spans["microbatch"], spans["chunk"])
        endings = np.array([_ending(*key) for key in keys], dtype=object)
        return openings[opening_of], endings[ending_of]

    def _opening(self, timeline: Timeline, column: int, name: int, kind: int, flags: int) -> bytes:
        names, place = timeline.names[column], timeline.ranks[column]
        neighbours = (place.prev_rank, place.next_rank) if flags else None
        key = (names[name] if name < len(names) else "", kind, flags, neighbours)
        if key not in self._around_step:
            title, category, peers, marks = describe_span(names, place, name, kind, flags)
            before = f'"name":{json.dumps(title)},"cat":"{category}","args":{{"step":'
            after = (f',"peers":"{peers}"' if peers else "") + (f',"marks":"{marks}"' if marks else "")
            self._around_step[key] = before.encode(), after.encode()
        return str(timeline.step).encode().join(self._around_step[key])


def _distinct(*fields: Array) -> tuple[list[tuple[int, ...]], Array]:
    """The combinations that occur, and each entry's place among them."""
    places = group_ids(*fields)
    examples = np.empty(places.max() + 1, dtype=int)
    examples[places] = np.arange(len(places))
    return list(zip(*(field[examples].tolist() for field in fields))), places


def _ending(microbatch: int, chunk: int) -> bytes:
    ending = f',"microbatch":{microbatch}' if microbatch >= 0 else ""
    if chunk >= 0:
        ending += f',"chunk":{chunk}'
    return ending.encode() + b"}"
