"""What a case's faults cost, from playing the same job without them."""

import numpy as np

from tests.support import synthetic_job as synthetic
from tests.support.accuracy.faults import LATEST_STEPS


class Truth:
    """Steps count from 1 over all launches. Abandoned steps and each launch's warm-up step are left out."""

    def __init__(self, case):
        self._launches, self._faults, self._times = case.launches, case.faults, {}
        self.last_step = case.launches[-1].last_step
        self.latest = (self.last_step - LATEST_STEPS + 1, self.last_step)

    def _by_step(self, of_launch):
        values = np.zeros(self.last_step + 1)
        for launch in self._launches:
            values[launch.step_numbers] = of_launch(launch)
        return values

    def _wall_ms(self, fixed=(), split=False):
        def of_launch(launch):
            for planted in fixed:
                launch = launch.without(planted.fault) if not split else _fixed(launch, planted.fault)
            return np.r_[0, synthetic.wall_times_ms(launch)[1:]]

        key = frozenset(fixed), split and any(map(_is_heavy_stage, (each.fault for each in fixed)))
        if key not in self._times:
            self._times[key] = self._by_step(of_launch)
        return self._times[key]

    def gains(self, fixed, first_step, last_step):
        """Of fixing those faults. A heavy stage gives two: with the best split, and with its work gone."""
        steps = slice(max(first_step, 0), last_step + 1)
        total_ms = self._wall_ms()[steps].sum() or np.nan
        return [float(1 - self._wall_ms(fixed, split)[steps].sum() / total_ms) for split in (True, False)]

    def span(self, planted):
        """The first and the last step of the fault."""
        strengths = self._by_step(
            lambda launch: planted.fault.strength(launch).ravel() * (planted.fault in launch.faults)
        )
        steps = np.flatnonzero(strengths)
        return int(steps[0]), self.last_step if planted.continues else int(steps[-1])

    def costs(self, planted):
        """The lowest and the highest cost that it can fairly be given."""
        first_step, last_step = self.span(planted)
        costs = self.gains([planted], first_step, last_step)
        steady = planted.timing not in ("recurs", "at random") and planted.fault.cause != "checkpoint"
        if planted.continues and steady:
            costs += self.gains([planted], max(first_step, self.latest[0]), last_step)
        return min(costs), max(costs)

    def latest_loss(self):
        return min(self.gains(self._faults, *self.latest))


def _is_heavy_stage(fault):
    return isinstance(fault, synthetic.StageImbalance)


def _fixed(job, fault):
    """A heavy stage's extra work cannot be removed, but layers can move to the other stages."""
    if not _is_heavy_stage(fault):
        return job.without(fault)
    heavy, each = fault.stage % job.stages, job.layer_count // job.stages
    others = [stage for stage in range(job.stages) if stage != heavy]
    extra = (fault.factor - 1) * each
    moved = min(range(each), key=lambda count: max(extra - count, -(-count // len(others))))
    split = [each] * job.stages
    split[heavy] -= moved
    for number in range(moved):
        split[others[number % len(others)]] += 1
    return job.but(layer_split=tuple(split))
