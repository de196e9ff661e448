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
_FEW, _MOST_MOVES = 8, 64
#: A move takes layers from one of this many positions, and gives them to one of as many.
_POSITIONS_IN_MOVES = 12


class Ranked(NamedTuple):
    rough_ms: float
    configuration: Configuration
    is_best_of_rule: bool


class Placer:
    """Gives the configuration other placements, with as many stages and chunks."""

    def __init__(self, planner: Planner, configuration: Configuration) -> None:
        self._planner, self._configuration = planner, configuration
        self.time = RoughTime(configuration, planner.time.costs(configuration))
        self._best: dict[bool, list[Ranked]] = {}

    def plain(self, must_fit: bool) -> list[Ranked]:
        """Those that take no decision about the split."""
        own = self._configuration
        plain = plain_placements(self._planner.job.configuration, own.stages, own.chunks)
        by_layers = {placement.layers: placement for placement in plain}
        return self._ranked(np.array(list(by_layers)), must_fit, lambda layers: by_layers[tuple(layers)])

    def best(self, must_fit: bool) -> list[Ranked]:
        """The best few under each of the stack's rules."""
        if must_fit not in self._best:
            self._best[must_fit] = []
            for rule in self._rules():
                layers = _listed(rule)
                if layers is None:
                    layers = self._around(rule, self._improved(rule, must_fit), must_fit)
                self._best[must_fit] += self._ranked(layers, must_fit, rule.placement)
        return self._best[must_fit]

    def near(self) -> list[Ranked]:
        """The best few that fit and are one move away from the configuration's own."""
        own = np.array(self._configuration.placement.layers)
        return [
            each
            for rule in self._rules()
            if rule.kind is SplitKind.ANY and _follows(rule, own[None])[0]
            for each in self._ranked(self._around(rule, own, True)[1:], True, rule.placement)
        ]

    def _rules(self) -> list[SplitRule]:
        own = self._configuration
        return split_rules(self._planner.job.options, own.stages, own.chunks, own.recomputation)

    def _ranked(self, layers: Array, must_fit: bool, place: Callable[[list[int]], Placement]) -> list[Ranked]:
        if must_fit and len(layers):
            layers = layers[(self._excess_bytes(layers) <= 0).all(axis=1)]
        if not len(layers):
            return []
        rough_ms = self.time.step_ms(layers)
        return [
            Ranked(
                rough_ms[row], replace(self._configuration, placement=place(layers[row].tolist())), nth == 0
            )
            for nth, row in enumerate(np.argsort(rough_ms, kind="stable")[:_FEW])
        ]

    def _improved(self, rule: SplitRule, must_fit: bool) -> Array:
        """From equal times, it moves layers: first until every stage fits, and then for speed."""
        own = self.time.balanced(rule.multiple, rule.fewest_at_ends)
        for _ in range(_MOST_MOVES):
            layers = self._around(rule, own, must_fit)
            rough_ms = self.time.step_ms(layers)
            over_bytes = np.zeros(len(layers))
            if must_fit:
                over_bytes = np.maximum(self._excess_bytes(layers), 0).sum(axis=1)
            if over_bytes[0] > 0:
                # Of the moves that help much, the quickest.
                relief = over_bytes[0] - over_bytes
                if relief.max() <= 0:
                    break
                over_bytes = np.where(relief >= relief.max() / 2, 0, np.inf)
            row = np.lexsort((rough_ms, over_bytes))[0]
            if row == 0:
                break
            own = layers[row]
        return own

    def _around(self, rule: SplitRule, own: Array, must_fit: bool) -> Array:
        """That placement first, and then those with one group of layers on another position."""
        givers = takers = np.arange(len(own))
        if len(own) > _POSITIONS_IN_MOVES:
            chunk_ms = np.add(*self.time.pass_ms(own[None]))[0]
            load_ms = (chunk_ms + chunk_ms.sum(axis=0)).ravel()
            excess = np.tile(self._excess_bytes(own[None])[0] * must_fit, rule.chunks)
            can_give = own - rule.multiple >= _fewest(rule)
            givers = np.lexsort((-load_ms, excess <= 0, ~can_give))[:_POSITIONS_IN_MOVES]
            half = _POSITIONS_IN_MOVES // 2
            lightest = np.lexsort((load_ms, excess > 0))
            takers = np.union1d(lightest[:_POSITIONS_IN_MOVES], np.argsort(excess, kind="stable")[:half])
        unit = np.eye(len(own), dtype=int) * rule.multiple
        moves = (unit[takers][None] - unit[givers][:, None])[givers[:, None] != takers]
        layers = own + moves
        return np.vstack((own, layers[_follows(rule, layers)]))

    def _excess_bytes(self, layers: Array) -> Array:
        excess = self._planner.memory.excess_bytes(self._configuration, layers)
        return np.zeros((len(layers), self._configuration.stages)) if excess is None else excess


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
