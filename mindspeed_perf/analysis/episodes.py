"""When a cause was at work: from which step, until which, and in what pattern."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.coincidences import Occasion, coinciding
from mindspeed_perf.analysis.levels import FEWEST_STEPS
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

# A cause that shows in this share of the steps is taken to be in all of them.
_LASTING_SHARE = 0.8
_FEWEST_BURSTS = 3
# A short stretch that costs less than this share of a typical one is noise.
_STRAY_SHARE = 0.2
_DRIFT_GROWTH, _FEWEST_DRIFT_STEPS = 1.6, 12


class Pattern(str, enum.Enum):
    """The value is the name in JSON."""

    THROUGHOUT = "throughout"
    SHIFT = "shift"
    DRIFT = "drift"
    BURSTS = "bursts"
    PERIODIC = "periodic"


@dataclass(frozen=True)
class Episode:
    #: The rows in which the cause was seen at work.
    rows: Array
    #: All analysed rows from the first of those to the last, or to the end while it continues.
    between: Array
    first_step: int
    #: None while it continues.
    last_step: int | None
    pattern: Pattern
    #: Of the steps between, and of their time: the share in which it was at work.
    step_share: float = 1.0
    time_share: float = 1.0
    #: In steps, for Pattern.PERIODIC.
    period: int | None = None
    coincides_with: tuple[Occasion, ...] = ()
    #: `rows` holds only those of its bursts that a sample of the steps showed.
    is_sampled: bool = False

    @property
    def continues(self) -> bool:
        return self.last_step is None

    @property
    def is_lasting(self) -> bool:
        return self.pattern not in (Pattern.BURSTS, Pattern.PERIODIC)


class TimeAxis:
    """The analysed steps of one configuration. A position is a place among them."""

    def __init__(self, run: StepTable, rows: Array, step_ms: Array) -> None:
        self._run, self._rows, self._step_ms = run, rows, np.nan_to_num(step_ms)
        self._steps = run.steps[rows]
        # The ranks of a slow host all ask for the same one, which can take reading.
        self.lasting = functools.lru_cache(maxsize=None)(self._lasting)

    def _lasting(self, first: int = 0, last: int | None = None, pattern: Pattern | None = None) -> Episode:
        """In every step from one position to another, or to the end."""
        rows = self._rows[first : None if last is None else last + 1]
        first_step = self._shift_before(first, rising=True) or int(self._steps[first])
        last_step = None
        if last is not None:
            last_step = (self._shift_before(last + 1, rising=False) or int(self._steps[last]) + 1) - 1
        return Episode(
            rows,
            rows,
            first_step,
            last_step,
            pattern or (Pattern.SHIFT if first or last is not None else Pattern.THROUGHOUT),
            coincides_with=coinciding(self._run, [first_step]) if first else (),
        )

    def _shift_before(self, position: int, rising: bool) -> int | None:
        """In a long run, the steps just before a position may not have been read."""
        if not 0 < position < len(self._rows):
            return None
        return self._run.exact_step(self._rows[position - 1], self._rows[position], rising)

    def episodes(self, cost: Array, least: float, rows: Array | None = None) -> list[Episode]:
        """Where `cost` reaches `least`, the oldest first. It is by analysed row, or by one of `rows`."""
        positions = np.arange(len(self._rows)) if rows is None else np.searchsorted(self._rows, rows)
        measured = np.isfinite(cost)
        positions, cost = positions[measured], cost[measured]
        bursts = _without_strays(_bursts(cost >= least), cost)
        return [self._episode(group, cost, positions) for group in _grouped(bursts, len(cost))]

    def _episode(self, bursts: list[Array], cost: Array, positions: Array) -> Episode:
        """The bursts are indices into `cost` and `positions`."""
        active = np.concatenate(bursts)
        is_sample = 2 * len(positions) <= len(self._rows)
        fewest_quiet = FEWEST_STEPS - 1 if is_sample else FEWEST_STEPS
        continues = not _has_ended(bursts, len(cost), fewest_quiet)
        first, last = int(active[0]), len(cost) - 1 if continues else int(active[-1])
        if len(active) >= _LASTING_SHARE * (last - first + 1):
            # A lone quiet step at the start is noise.
            start = (
                0 if first <= 1 < len(active) else self._edge(positions[first - 1 : first + 1], rising=True)
            )
            end = None if continues else int(positions[last])
            if end is not None and last + 1 < len(cost):
                end = self._edge(positions[last : last + 2], rising=False) - 1
            return self.lasting(start, end, Pattern.DRIFT if _grows(cost[first : last + 1]) else None)

        onsets = self._steps[positions[[burst[0] for burst in bursts]]]
        period = None if is_sample else _period(onsets, self._steps[positions[first : last + 1]])
        step_share, time_share = self._shares(positions[first : last + 1], positions[active])
        return Episode(
            self._rows[positions[active]],
            self._rows[positions[first] : None if continues else positions[last] + 1],
            int(onsets[0]),
            None if continues else int(self._steps[positions[last]]),
            Pattern.PERIODIC if period else Pattern.BURSTS,
            step_share=step_share,
            time_share=time_share,
            period=period,
            coincides_with=coinciding(self._run, onsets.tolist()),
            is_sampled=len(positions) < _LASTING_SHARE * len(self._rows),
        )

    def _shares(self, measured: Array, active: Array) -> tuple[float, float]:
        """Of the steps and of their time. Where bursts clearly lengthen steps, unmeasured steps count too."""
        step_ms, quiet = self._step_ms[measured], np.setdiff1d(measured, active)
        is_active = np.isin(measured, active)
        shortest_ms, longest_quiet_ms = self._step_ms[active].min(), self._step_ms[quiet].max(initial=0)
        if shortest_ms > longest_quiet_ms > 0:
            step_ms = self._step_ms[measured[0] : measured[-1] + 1]
            is_active = step_ms > (shortest_ms + longest_quiet_ms) / 2
        return float(is_active.mean()), float(step_ms[is_active].sum() / max(step_ms.sum(), 1e-9))

    def _edge(self, around: Array, rising: bool) -> int:
        """The first position after a change. Between two that were measured, the step time shows where."""
        if len(around) < 2:
            return 0
        step_ms = self._step_ms[around[0] : around[1] + 1]
        sums = np.cumsum(step_ms - step_ms.mean())[:-1]
        return int(around[0] + 1 + (np.argmin(sums) if rising else np.argmax(sums)))


def _bursts(is_active: Array) -> list[Array]:
    active = np.flatnonzero(is_active)
    return np.split(active, np.flatnonzero(np.diff(active) > 1) + 1) if len(active) else []


def _without_strays(bursts: list[Array], cost: Array) -> list[Array]:
    if not bursts:
        return []
    sums = np.array([cost[burst].sum() for burst in bursts])
    ranked = np.sort(sums)
    typical = ranked[min(np.searchsorted(np.cumsum(ranked), ranked.sum() / 2), len(ranked) - 1)]
    is_kept = (sums >= _STRAY_SHARE * typical) | np.array([len(burst) >= FEWEST_STEPS for burst in bursts])
    # Many small ones are a pattern of their own, beside one large stall.
    if sums[~is_kept].sum() >= sums.sum() / 4:
        return bursts
    return [burst for burst, kept in zip(bursts, is_kept) if kept]


def _grouped(bursts: list[Array], count: int) -> list[list[Array]]:
    """A cause that comes back after a long quiet begins a new episode."""
    if len(bursts) < 2:
        return [bursts] if bursts else []
    gaps = _gaps(bursts)
    longest = int(np.argmax(gaps))
    others = np.delete(gaps, longest).max(initial=0)
    active = sum(map(len, bursts))
    is_pair_of_spikes = len(bursts) == 2 and active < 2 * FEWEST_STEPS
    is_long_quiet = gaps[longest] > max(2 * active, 8 * others, count / 4) and not is_pair_of_spikes
    # Bursts of one cause are about equally long.
    is_another_fault = len(bursts) == 2 and min(gaps[0], len(bursts[0])) >= 2 * FEWEST_STEPS
    if is_long_quiet or (is_another_fault and len(bursts[1]) > 1.5 * len(bursts[0])):
        return [bursts[: longest + 1], bursts[longest + 1 :]]
    return [bursts]


def _gaps(bursts: list[Array]) -> Array:
    return np.array([later[0] - earlier[-1] - 1 for earlier, later in zip(bursts, bursts[1:])], dtype=int)


def _has_ended(bursts: list[Array], count: int, fewest_quiet: int) -> bool:
    """Whether it has been quiet for too long to be only between two bursts."""
    quiet, gaps = count - 1 - int(bursts[-1][-1]), _gaps(bursts)
    if not len(gaps):
        # One spike is over as soon as it has passed.
        is_spike = len(bursts[0]) < min(fewest_quiet, count / 2)
        return is_spike or quiet >= fewest_quiet
    is_regular = len(bursts) >= _FEWEST_BURSTS and gaps.max() <= 1.2 * gaps.min() + 1
    are_long = min(np.median([len(burst) for burst in bursts]), np.median(gaps)) >= FEWEST_STEPS
    patience = 1.2 * gaps.max() + 1 if is_regular or are_long else max(2 * gaps.max(), 6 * gaps.mean())
    return bool(quiet >= fewest_quiet and quiet > patience)


def _grows(cost: Array) -> bool:
    if len(cost) < _FEWEST_DRIFT_STEPS:
        return False
    early, middle, late = (np.median(third) for third in np.array_split(cost, 3))
    rise = late - early
    return bool(late >= _DRIFT_GROWTH * early and early + rise / 5 < middle < late - rise / 5)


def _period(onsets: Array, steps: Array) -> int | None:
    """`steps` are those that were measured, which in a long run are not all."""
    if len(onsets) < _FEWEST_BURSTS:
        return None
    period = int(np.gcd.reduce(np.diff(onsets)))
    expected = np.count_nonzero((steps - onsets[0]) % period == 0)
    return period if period > 1 and len(onsets) >= _LASTING_SHARE * expected else None
