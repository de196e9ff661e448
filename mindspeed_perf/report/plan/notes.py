"""What the planner assumed or could not measure, in words."""

from __future__ import annotations

from typing import Any, Callable

from mindspeed_perf.analysis.planning.time import TimeNote

_ABOUT_TIME = {
    TimeNote.EQUAL_LAYERS: "No detail step timed every layer, so layers count as equal and ranges are wider.",
    TimeNote.NO_TRANSFER_TIMES: "No transfer between stages was timed, so ranges are wider.",
    TimeNote.UNEXPLAINED_TIME: (
        "The schedule with healthy ranks misses the measured step by more than 10%, so ranges are wider. "
        "If `report` names a fault, fix that first."
    ),
}


def about_time(note: TimeNote) -> str:
    return _ABOUT_TIME[note]


#: A function for each kind of note, which its argument's annotation names.
SENTENCES: tuple[Callable[[Any], str], ...] = (about_time,)
