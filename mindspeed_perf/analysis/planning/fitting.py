"""How much recomputation a pipeline needs: more leaves room for a better split, but takes time itself."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable

from mindspeed_perf.analysis.planning.placements import Placer, Ranked
from mindspeed_perf.analysis.planning.variants import Variants
from mindspeed_perf.stacks.configuration.choices import Configuration, Recomputation, RecomputeMethod

#: Less recomputation is tried until the split that it needs is slower than the best by this factor.
_MUCH_SLOWER = 1.1


def fitting_configurations(pipeline: Configuration, variants: Variants, most_ms: float) -> list[Ranked]:
    """Promising configurations that fit, the quickest first. Those slower than `most_ms` may be missing."""

    def placer_for(recomputation: Recomputation) -> Placer | None:
        """None if it is too slow however the layers lie, or the stack refuses it."""
        configuration = variants.accepted(replace(pipeline, recomputation=recomputation))
        if configuration is None:
            return None
        placer = variants.placer(configuration)
        return placer if placer.time.least_ms() <= most_ms and placer.quickest.rough_ms <= most_ms else None

    def that_fit(recomputation: Recomputation) -> list[Ranked]:
        placer = placer_for(recomputation)
        return placer.that_fit if placer else []

    def is_enough(recomputation: Recomputation) -> bool:
        """More cannot be quicker."""
        placer = placer_for(recomputation)
        return placer is None or placer.quickest_fits

    tried = variants.recomputations(pipeline)
    # Each of these takes more time and less memory than the one before. The others have no such order.
    amounts = [
        each for each in tried if each.method is not RecomputeMethod.SELECTIVE and not _is_grouped(each)
    ]
    enough = 0
    if len(amounts) > 1 and not is_enough(amounts[0]):
        # Stop if even the most does not fit. Without a time limit, go on to try groups of layers.
        most = variants.accepted(replace(pipeline, recomputation=amounts[-1]))
        if most_ms < math.inf and most is not None and variants.placer(most).is_too_large:
            return []
        enough = _first_enough(amounts, is_enough)
    found: list[Ranked] = []
    for amount in reversed(amounts[: enough + 1]):
        if placer := placer_for(amount):
            own = placer.that_fit
            found += own
            if not own or _least_ms(own) > _MUCH_SLOWER * _least_ms(found):
                break
    needs_some = enough > 0 or not found
    for other in tried:
        # The recorded one has the narrowest range, so it may be the only one that is surely faster.
        is_recorded = other == pipeline.recomputation
        is_selective = other.method is RecomputeMethod.SELECTIVE
        if (
            is_recorded
            or (is_selective and needs_some)
            or (_is_grouped(other) and not found and most_ms == math.inf)
        ):
            found += that_fit(other)
    return sorted(dict.fromkeys(found), key=lambda each: each.rough_ms)


def _first_enough(amounts: list[Recomputation], is_enough: Callable[[Recomputation], bool]) -> int:
    """Its index, or the last if none is. `bisect` takes a key only from Python 3.10."""
    low, high = 0, len(amounts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(amounts[middle]) else (middle + 1, high)
    return low


def _is_grouped(recomputation: Recomputation) -> bool:
    """Groups of layers take as long as single ones, and rarely less memory."""
    return recomputation.method is RecomputeMethod.UNIFORM and recomputation.layers > 1


def _least_ms(ranked: list[Ranked]) -> float:
    return min(each.rough_ms for each in ranked)
