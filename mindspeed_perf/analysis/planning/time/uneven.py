"""Steps whose passes vary as the recorded ones did, as with sequences of different lengths.

Stages then wait for each other in the steady state too, and neither balance nor interleaving removes that.
"""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.planning.time.measured import Spread
from mindspeed_perf.analysis.simulation.generated import GeneratedStep, StepCosts
from mindspeed_perf.analysis.sources.rank_log import Array

_DRAWS = 32


def uneven_ms(
    step: GeneratedStep, costs: StepCosts, microbatches: int, dp_size: int, spread: Spread
) -> Array:
    """By variant: the mean of some steps. All variants meet the same random numbers, on every call."""
    random, variants = np.random.default_rng(0), costs.forward.shape[1]
    logs = (
        spread.between_microbatches
        * random.standard_normal((step.microbatches, _DRAWS))[step.pass_microbatch]
    )
    factors = np.exp(logs + spread.between_passes * random.standard_normal(logs.shape))
    factors /= factors.mean(axis=0)
    steps_ms = [
        step.step_ms(
            StepCosts(*(each[:, [variant] * _DRAWS] for each in costs)), microbatches, factors
        ).mean()
        for variant in range(variants)
    ]
    # The step waits for the replica with the most work.
    work_spread = np.sqrt(np.expm1(spread.between_microbatches**2) / microbatches)
    slowest = np.exp(work_spread * random.standard_normal((_DRAWS**2 // dp_size + _DRAWS, dp_size)))
    return np.asarray(np.array(steps_ms) * slowest.max(axis=1).mean() / slowest.mean())
