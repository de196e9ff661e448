"""Chooses the steps that stand for a long run."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array

# Findings compare a step with the one before.
STRETCH_STEPS = 8
#: The verdict is about the latest steps, and the replay needs their spans.
LATEST_STEPS = 24
_FEWEST_STEPS = LATEST_STEPS + STRETCH_STEPS


def sample_configurations(configurations: list[Array], most: int) -> list[Array]:
    """Of each one's steps. The latest gets half of the sample or more, and the oldest of many get nothing."""
    *earlier, latest = configurations
    share = len(latest) / sum(map(len, configurations))
    own = min(len(latest), max(most // 2, int(most * share)))
    if earlier:
        own = min(own, most - _FEWEST_STEPS)
    left = most - own
    kept = earlier[len(earlier) - min(len(earlier), left // _FEWEST_STEPS) :]
    spare = (left - _FEWEST_STEPS * len(kept)) / max(1, sum(map(len, kept)))
    return [
        *(steps[:0] for steps in earlier[: len(earlier) - len(kept)]),
        *(even_sample(steps, _FEWEST_STEPS + int(spare * len(steps))) for steps in kept),
        even_sample(latest, own),
    ]


def even_sample(steps: Array, most: int) -> Array:
    """The latest steps, and a stretch from each of equal parts of the others. One begins at the first."""
    if len(steps) <= most:
        return steps
    others, latest = np.split(steps, [-LATEST_STEPS])
    edges = np.linspace(0, len(others), (most - LATEST_STEPS) // STRETCH_STEPS + 1).astype(int)
    # At a place that varies, so as not to fall in step with anything periodic.
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - STRETCH_STEPS + 1)
    starts[0] = 0
    return np.append(others[(starts[:, None] + np.arange(STRETCH_STEPS)).ravel()], latest)
