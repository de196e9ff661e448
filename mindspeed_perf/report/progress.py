"""Progress for work that turns out to be long. On stderr, so that JSON on stdout stays whole."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from mindspeed_perf.analysis.progress import TRACKER, Item, Work

_TITLES = {
    Work.OPENING_RANKS: "Opening ranks",
    Work.READING_RANKS: "Reading ranks",
    Work.LOADING_STEPS: "Loading steps",
    Work.DRAWING_STEPS: "Drawing steps",
    Work.WRITING_STEPS: "Writing steps",
    Work.WRITING_RANKS: "Writing the ranks of a step",
}
_QUIET_S = 2.0
_REDRAW_S = 0.2


class _Display:
    """Bars on a terminal. Elsewhere, as in a log, a line now and then."""

    def __init__(self) -> None:
        self.bars = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )

    def track(self, items: Sequence[Item], work: Work) -> Iterator[Item]:
        in_place = self.bars.console.is_interactive
        bar = self.bars.add_task(_TITLES[work], total=len(items), visible=False)
        next_s = time.monotonic() + _QUIET_S
        try:
            for done, item in enumerate(items):
                if time.monotonic() >= next_s:
                    next_s = time.monotonic() + (_REDRAW_S if in_place else _QUIET_S)
                    if in_place:
                        self.bars.start()
                        self.bars.update(bar, completed=done, visible=True, refresh=True)
                    else:
                        self.bars.console.out(f"{_TITLES[work]}: {done} of {len(items)}", highlight=False)
                yield item
        finally:
            self.bars.remove_task(bar)
            if not self.bars.tasks:
                self.clear()

    def clear(self) -> None:
        if self.bars.live.is_started:
            self.bars.stop()


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    display = _Display()
    token = TRACKER.set(display)
    try:
        yield
    finally:
        TRACKER.reset(token)
        display.clear()
