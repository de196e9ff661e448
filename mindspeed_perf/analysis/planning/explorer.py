"""Decides which configurations are worth a prediction. Its limits are counts, so it always does the same."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Iterable, Iterator, NamedTuple

from mindspeed_perf.analysis.planning.changes import Choice, changes, plain_overlaps, plain_placements
from mindspeed_perf.analysis.planning.fitting import fitting_configurations
from mindspeed_perf.analysis.planning.placements import Placer
from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.analysis.planning.variants import Variants
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, Refusal

#: A smaller gain is not worth a restart.
LEAST_GAIN = 0.01
#: These numbers of chunks are tried at every pipeline size.
_USUAL_CHUNKS = (1, 2, 4)
#: A first look at a pipeline predicts so many configurations. One within this share of the best gets more.
_FIRST_LOOK, _NEAR_THE_BEST = 2, 0.05
#: The formula leaves costs out, so it is too low, but for errors of this share.
_FORMULA_ERROR = 0.02


class _Effort(NamedTuple):
    #: First looks at pipelines with other numbers of chunks.
    other_pipelines: int
    #: Close looks; and for each, the configurations that are predicted and the rounds of moves after them.
    best_pipelines: int
    close_look: int
    rounds: int


_THOROUGH = _Effort(other_pipelines=6, best_pipelines=4, close_look=16, rounds=6)
#: For a model with many layers and up to two choices, which every report may search.
_QUICK = _Effort(other_pipelines=1, best_pipelines=1, close_look=6, rounds=3)
_MANY_LAYERS = 24


class _Rank(NamedTuple):
    """The lowest is the best."""

    is_unadvisable: bool
    may_not_fit: bool
    step_ms: float


class _Look(NamedTuple):
    pipeline: Configuration
    best: Prediction
    rank: _Rank
    #: In the order in which to predict them.
    promising: list[Configuration]


class Explorer:
    """`must_change` says that the job cannot stay as it is, so that any gain will do."""

    def __init__(self, planner: Planner, devices: int | None, must_change: bool) -> None:
        self._planner, self._devices, self._must_change = planner, devices, must_change
        self._current = planner.configuration
        #: None for one that was refused.
        self._predictions: dict[Configuration, Prediction | None] = {}
        self._changes: dict[Configuration, frozenset[Choice]] = {}
        self._placers: dict[tuple[Configuration, bool], Placer] = {}
        self._explored: set[frozenset[Choice]] = set()
        #: Why some configurations that the stack accepts could not be predicted.
        self.refusal: Refusal | None = None
        rough_ms = Placer(planner, self._current, varies_split=False).quickest.rough_ms
        self._rough_scale = min(1.0, planner.current.step_ms.value / rough_ms) * (1 - _FORMULA_ERROR)

    def predictions(self, vary: frozenset[Choice]) -> list[Prediction]:
        """All so far that change no other choice, the quickest first."""
        found = [each for each in self._predictions.values() if each and self.changes(each) <= vary]
        return sorted(found, key=lambda each: each.step_ms.value)

    def changes(self, prediction: Prediction) -> frozenset[Choice]:
        return self._changes[prediction.configuration]

    def is_advisable(self, prediction: Prediction) -> bool:
        is_faster = prediction.gain.low > 0 and prediction.gain.value >= LEAST_GAIN
        is_new = prediction.configuration != self._current
        return is_new and (is_faster or self._must_change) and self._planner.is_safe(prediction)

    def explore(self, vary: frozenset[Choice]) -> None:
        """Predicts the best configuration that changes only those choices, and its close rivals."""
        if vary in self._explored:
            return
        self._explored.add(vary)
        is_quick = len(vary) <= 2 and sum(self._current.placement.layers) > _MANY_LAYERS
        effort = _QUICK if is_quick else _THOROUGH
        variants = Variants(self._planner, vary, self._devices, self._placers)
        least_ms = {each: variants.placer(each).time.least_ms() for each in variants.pipelines()}
        usual_chunks = (*_USUAL_CHUNKS, self._current.chunks)
        usual = sorted((each for each in least_ms if each.chunks in usual_chunks), key=least_ms.__getitem__)
        looks = list(self._first_looks(usual, variants))
        # What the formula left out at a pipeline size says whether its other numbers of chunks have a chance.
        missed_by_formula = {
            look.pipeline.stages: (look.rank.is_unadvisable, look.rank.step_ms - least_ms[look.pipeline])
            for look in sorted(looks, key=lambda look: look.rank, reverse=True)
        }

        def expected_ms(pipeline: Configuration) -> tuple[bool, float]:
            is_unadvisable, other_ms = missed_by_formula.get(pipeline.stages, (True, math.inf))
            return is_unadvisable, least_ms[pipeline] + other_ms

        others = sorted((each for each in least_ms if each.chunks not in usual_chunks), key=expected_ms)
        looks += itertools.islice(self._first_looks(others, variants), effort.other_pipelines)
        for look in sorted(looks, key=lambda look: look.rank)[: effort.best_pipelines]:
            if look.best.step_ms.value <= self._time_to_beat_ms(vary) * (1 + _NEAR_THE_BEST):
                best = min(look.best, *self.predict(look.promising[: effort.close_look]), key=self._rank)
                self._improve(best, variants, effort.rounds)

    def predict(self, configurations: Iterable[Configuration]) -> list[Prediction]:
        """Without those that the stack or a model refuses."""
        asked = list(dict.fromkeys(configurations))
        new = [each for each in asked if each not in self._predictions]
        self._predictions.update(dict.fromkeys(new))
        try:
            predicted = self._planner.predict([each for each in new if self._planner.accepts(each)])
        except Refusal as refusal:  # The run timed no link that they need. A call is about one pipeline.
            predicted, self.refusal = [], refusal
        for prediction in predicted:
            self._predictions[prediction.configuration] = prediction
            self._changes[prediction.configuration] = changes(self._current, prediction.configuration)
        return [found for each in asked if (found := self._predictions[each])]

    def without_one_change(self, configuration: Configuration) -> Iterator[Configuration]:
        current, stages = self._current, configuration.stages
        yield replace(configuration, recomputation=current.recomputation)
        yield replace(configuration, distributed_optimizer=current.distributed_optimizer)
        yield replace(configuration, micro_batch_size=current.micro_batch_size)
        plain = plain_overlaps(current, configuration.chunks)
        yield replace(configuration, overlaps=plain)
        yield replace(configuration, overlaps=plain, distributed_optimizer=current.distributed_optimizer)
        for overlap in sorted(configuration.overlaps ^ plain, key=lambda each: each.value):
            yield replace(configuration, overlaps=configuration.overlaps ^ {overlap})
        for placement in plain_placements(current, stages, configuration.chunks):
            yield replace(configuration, placement=placement)

    def _rank(self, prediction: Prediction) -> _Rank:
        """Where nothing is surely faster yet, the slow end of the range must come down first."""
        if self.is_advisable(prediction):
            return _Rank(False, False, prediction.step_ms.value)
        return _Rank(True, not self._planner.is_safe(prediction), prediction.step_ms.high)

    def _time_to_beat_ms(self, vary: frozenset[Choice]) -> float:
        best = next(filter(self.is_advisable, self.predictions(vary)), None)
        if best is not None:
            return best.step_ms.value
        return math.inf if self._must_change else self._planner.current.step_ms.value

    def _first_looks(self, pipelines: list[Configuration], variants: Variants) -> Iterator[_Look]:
        for pipeline in pipelines:
            most_ms = self._time_to_beat_ms(variants.vary) / self._rough_scale
            first, others = [], []
            for is_sharded in variants.shardings(pipeline):
                sharded = replace(pipeline, distributed_optimizer=is_sharded)
                fitting = fitting_configurations(sharded, variants, most_ms)
                ranked = [each for each in fitting if each.rough_ms <= most_ms]
                first += ranked[:1]
                others += ranked[1:]
            # The best that simpler flags can spell may be as good as the best of all.
            others.sort(key=lambda each: (not each.is_best_of_rule, each.rough_ms))
            promising = list(dict.fromkeys(each.configuration for each in first + others))
            if predicted := self.predict(promising[:_FIRST_LOOK]):
                best = min(predicted, key=self._rank)
                yield _Look(pipeline, best, self._rank(best), promising)
            if pipeline.stages == self._current.stages and (own := variants.accepted(pipeline)):
                placer = variants.placer(own)
                if placer.time.least_ms() <= most_ms and not placer.quickest_fits:
                    self.predict([placer.quickest.configuration])  # To tell the reader why it is left out.

    def _improve(self, best: Prediction, variants: Variants, rounds: int) -> None:
        """The formula knows nothing of transfers or gradients, so the last moves follow the predictions."""
        for _ in range(rounds):
            own = best.configuration
            near = list(self.without_one_change(own))
            if Choice.OVERLAP in variants.vary:
                switches = [each for each in variants.overlaps(own) if each is not Overlap.TRANSFERS]
                near += [replace(own, overlaps=own.overlaps ^ {each}) for each in switches]
            near += [each.configuration for each in variants.placer(own).near()]
            allowed = [each for each in self.predict(near) if self.changes(each) <= variants.vary]
            best = min([best, *allowed], key=self._rank)
            if best.configuration == own:
                return
