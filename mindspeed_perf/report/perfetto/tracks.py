"""Perfetto drops a slice that partly overlaps another on its track, so a track takes only what nests."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array


@dataclass
class Track:
    tid: int
    #: Where the earlier steps' slices end. Hosts are aligned anew in each step, so the next may begin sooner.
    free_from_us: int = 0

    def take(self, starts_us: Array, ends_us: Array, sends: Array) -> Array:
        """Which of a step's slices it takes. They must be sorted by their starts, the longer first."""
        refused = []
        # The ends of the open slices: the innermost, and those around it.
        open_until_us: float = math.inf
        outer_ends_us: list[float] = []
        closed_until_us = self.free_from_us
        offered = zip(range(len(sends)), starts_us.tolist(), ends_us.tolist(), sends.tolist())
        for place, start_us, end_us, is_sender in offered:
            while open_until_us <= start_us:
                open_until_us = outer_ends_us.pop()
            if start_us < closed_until_us or end_us > open_until_us:
                refused.append(place)
            elif is_sender:
                # An arrow leaves from the innermost slice, so nothing may nest in one that sends.
                closed_until_us = end_us
            else:
                outer_ends_us.append(open_until_us)
                open_until_us = end_us
        taken = np.ones(len(sends), dtype=bool)
        taken[refused] = False
        self.free_from_us = int(ends_us[taken].max(initial=self.free_from_us))
        return taken
