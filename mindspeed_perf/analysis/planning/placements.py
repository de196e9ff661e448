"""The most promising placements of the layers, when everything else about a configuration is settled."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace
from typing import Callable, NamedTuple

import numpy as np

from mindspeed_perf.analysis.planning.changes import plain_placements
from mindspeed_perf.analysis.planning.planner import Planner
from mindspeed_perf.analysis.planning.rough_time import RoughTime
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Placement
from mindspeed_perf.stacks.configuration.splits import SplitKind, SplitRule, split_rules

#: A free split with no more placements than this is ranked whole. A larger one is improved move by move.
_MOST_LISTED = 2000
#: Of a list, so many of the quickest are checked against memory.
_MOST_CHECKED = 500
_KEPT_PER_RULE, _MOST_MOVES = 8, 24
#: A move takes layers from one of this many positions, and gives them to one of as many.
_POSITIONS_IN_MOVES = 8
#: A split that needs more than this to fit is no match for recomputation.
_MOST_SLOWDOWN = 1.6


class Ranked(NamedTuple):
    rough_ms: float
    configuration: Configuration
    is_best_of_rule: bool


class _Options(NamedTuple):
    """Placements that one rule allows, the quickest first."""

    #: By placement and position.
    layers: Array
    rough_ms: Array
    place: Callable[[list[int]], Placement]


class Placer:
    """Gives the configuration other placements, with as many stages and chunks."""

    def __init__(self, planner: Planner, configuration: Configuration, varies_split: bool) -> None:
        self._memory, self._configuration = planner.memory, configuration
        self.time = RoughTime(configuration, planner.time.costs(configuration))
        stages, chunks = configuration.stages, configuration.chunks
        plain = plain_placements(planner.configuration, stages, chunks)
        self._plain = {placement.layers: placement for placement in plain}
        rules = split_rules(planner.job.options, stages, chunks, configuration.recomputation)
        self._rules = [rule for rule in rules if varies_split and rule.kind is not SplitKind.EVEN]
        if varies_split:
            even = (next(rule.placements()) for rule in rules if rule.kind is SplitKind.EVEN)
            self._plain = {**{placement.layers: placement for placement in even}, **self._plain}

    @functools.cached_property
    def quickest(self) -> Ranked:
        """Whether it fits or not."""
        return self._ranked(min(self._unlimited, key=lambda each: each.rough_ms[0]), np.array([0]))[0]

    @functools.cached_property
    def quickest_fits(self) -> bool:
        return bool(self._fits(np.array([self.quickest.configuration.placement.layers]))[0])

    @functools.cached_property
    def is_too_large(self) -> bool:
        """With equal times every stage is overfull, so that no layer has anywhere to go."""
        return bool((self._excess_bytes(self.time.balanced(1, 0)[None]) > 0).all())

    @functools.cached_property
    def that_fit(self) -> list[Ranked]:
        """The best few under each of the stack's rules."""
        by_rule = list(self._unlimited)
        for rule, options in zip(self._rules, self._unlimited):
            if _listed(rule) is None and not self._fits(options.layers[:1])[0]:
                by_rule.append(self._improved(rule, options.layers[0], must_fit=True))
        return self._fitting(by_rule)

    def near(self) -> list[Ranked]:
        """The best few that fit and are one move away from the configuration's own."""
        own = np.array(self._configuration.placement.layers)
        rules = [rule for rule in self._rules if rule.kind is SplitKind.ANY and _follows(rule, own[None])[0]]
        no_excess = np.zeros(self._configuration.stages)
        return self._fitting(
            [self._options(self._around(rule, own, no_excess), rule.placement) for rule in rules]
        )

    @functools.cached_property
    def _unlimited(self) -> list[_Options]:
        """By rule, and then those that take no decision about the split."""
        found = []
        for rule in self._rules:
            if (layers := _listed(rule)) is not None:
                found.append(self._options(layers, rule.placement))
            else:
                start = self.time.balanced(rule.multiple, rule.fewest_at_ends)
                found.append(self._improved(rule, start, must_fit=False))
        return found + [
            self._options(np.array([layers]), lambda own: self._plain[tuple(own)]) for layers in self._plain
        ]

    def _options(self, layers: Array, place: Callable[[list[int]], Placement]) -> _Options:
        rough_ms = self.time.step_ms(layers)
        order = np.argsort(rough_ms, kind="stable")[:_MOST_CHECKED]
        return _Options(layers[order], rough_ms[order], place)

    def _fitting(self, by_rule: list[_Options]) -> list[Ranked]:
        if not by_rule:
            return []
        # Asking about memory is what takes the time, and most often the first few fit.
        first_fit = self._fits(np.concatenate([each.layers[:_KEPT_PER_RULE] for each in by_rule]))
        found = []
        for options in by_rule:
            fits, first_fit = np.split(first_fit, [min(len(options.layers), _KEPT_PER_RULE)])
            if not fits[0] and len(options.layers) > _KEPT_PER_RULE:
                fits = self._fits(options.layers)
            found += self._ranked(options, np.flatnonzero(fits)[:_KEPT_PER_RULE])
        return found

    def _ranked(self, options: _Options, rows: Array) -> list[Ranked]:
        return [
            Ranked(
                float(options.rough_ms[row]),
                replace(self._configuration, placement=options.place(options.layers[row].tolist())),
                row == rows[0],
            )
            for row in rows
        ]

    def _improved(self, rule: SplitRule, own: Array, must_fit: bool) -> _Options:
        """Moves layers, first until every stage fits and then for speed. It gives the last neighbourhood."""
        excess = self._excess_bytes(own[None], must_fit)[0]
        most_ms = _MOST_SLOWDOWN * self.time.step_ms(own[None])[0]
        layers = own[None]
        for _ in range(0 if (excess > 0).all() else _MOST_MOVES):
            layers = self._around(rule, own, excess)
            rough_ms, excesses = self.time.step_ms(layers), self._excess_bytes(layers, must_fit)
            over_bytes = np.maximum(excesses, 0).sum(axis=1)
            relief = over_bytes[0] - over_bytes
            # Of the moves that help much, the quickest. Once it fits, those are all that still fit.
            row = np.where(relief >= relief.max() / 2, rough_ms, np.inf).argmin()
            own, excess = layers[row], excesses[row]
            is_stuck = over_bytes[0] > 0 and (relief.max() <= 0 or (excess > 0).all())
            if row == 0 or is_stuck or rough_ms[row] > most_ms:
                break
        return self._options(layers, rule.placement)

    def _around(self, rule: SplitRule, own: Array, excess: Array) -> Array:
        """That placement first, then those that are one move away, and then a few that are several."""
        chunk_ms = np.add(*self.time.pass_ms(own[None]))[0]
        load_ms, is_over = (chunk_ms + chunk_ms.sum(axis=0)).ravel(), np.tile(excess > 0, rule.chunks)
        givers = np.lexsort((-load_ms, ~is_over, own - rule.multiple < _fewest(rule)))
        takers = np.lexsort((load_ms, is_over))
        roomiest = np.lexsort((load_ms, np.tile(excess, rule.chunks)))
        unit = np.eye(len(own), dtype=int) * rule.multiple
        give, take = (_stages_in_turn(order, rule.stages) for order in (givers, takers))
        roomy = _stages_in_turn(roomiest, rule.stages)
        few = _POSITIONS_IN_MOVES
        single = unit[np.union1d(take[:few], roomy[: few // 2])][None] - unit[give[:few]][:, None]
        pairs = max(rule.stages // 2, 1)
        several = [(unit[order[:pairs]] - unit[give[:pairs]]).cumsum(axis=0) for order in (take, roomy)]
        moves = np.concatenate((single.reshape(-1, len(own)), *several, 3 * several[1]))
        layers = own + np.array(list({move.tobytes(): move for move in moves if move.any()}.values()))
        return np.vstack((own, layers[_follows(rule, layers)]))

    def _fits(self, layers: Array) -> Array:
        return np.asarray((self._excess_bytes(layers) <= 0).all(axis=1))

    def _excess_bytes(self, layers: Array, must_fit: bool = True) -> Array:
        excess = self._memory.excess_bytes(self._configuration, layers) if must_fit else None
        return np.zeros((len(layers), self._configuration.stages)) if excess is None else excess


def _stages_in_turn(positions: Array, stages: int) -> Array:
    """The same order, except that each stage's first position comes before any stage's second."""
    is_later = np.ones(len(positions), dtype=bool)
    is_later[np.unique(positions % stages, return_index=True)[1]] = False
    return np.asarray(positions[np.argsort(is_later, kind="stable")])


def _fewest(rule: SplitRule) -> Array:
    fewest = np.full(rule.stages * rule.chunks, rule.multiple)
    fewest[[0, -1]] = rule.fewest_at_ends
    return fewest


def _follows(rule: SplitRule, layers: Array) -> Array:
    return np.asarray(((layers >= _fewest(rule)) & (layers % rule.multiple == 0)).all(axis=1))


@functools.lru_cache(maxsize=64)
def _listed(rule: SplitRule) -> Array | None:
    """By placement and position. None if there are too many."""
    if rule.kind is not SplitKind.ANY:
        return np.array([placement.layers for placement in rule.placements()])
    fewest = _fewest(rule)
    spare, cuts = (rule.layers - int(fewest.sum())) // rule.multiple, len(fewest) - 1
    if math.comb(spare + cuts, cuts) > _MOST_LISTED:
        return None
    inner = np.array(list(itertools.combinations_with_replacement(range(spare + 1), cuts)))
    return np.asarray(np.diff(inner, axis=1, prepend=0, append=spare) * rule.multiple + fewest)
