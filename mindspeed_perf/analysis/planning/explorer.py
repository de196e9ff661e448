"""Decides which configurations are worth a prediction. Its limits are counts, so it always does the same."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Iterable, Iterator, NamedTuple

from mindspeed_perf.analysis.planning.changes import Choice, changes, plain_overlaps, plain_placements
from mindspeed_perf.analysis.planning.placements import Placer, Ranked
from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.analysis.planning.variants import Variants
from mindspeed_perf.stacks.configuration.choices import Configuration, Recomputation, RecomputeMethod, Refusal

#: A smaller gain is not worth a restart.
LEAST_GAIN = 0.01
#: Of each pipeline, so many configurations are predicted at first, and so many if it is among the best.
_FIRST_LOOK, _CLOSE_LOOK = 2, 16
#: At most so many pipelines get a close look, if they are within this share of the best.
_BEST_PIPELINES, _NEAR_THE_BEST = 4, 0.05
_MOST_ROUNDS = 6
#: The formula leaves costs out, so it is too low, but for errors of this share.
_FORMULA_ERROR = 0.02
_SELECTIVE = Recomputation(RecomputeMethod.SELECTIVE)


class _Pipeline(NamedTuple):
    best: Prediction
    promising: list[Configuration]


class Explorer:
    """`must_change` says that the job cannot stay as it is, so that any gain will do."""

    def __init__(self, planner: Planner, devices: int | None, must_change: bool) -> None:
        self._planner, self._devices, self._must_change = planner, devices, must_change
        self._current = planner.job.configuration
        #: None for one that was refused.
        self._predictions: dict[Configuration, Prediction | None] = {}
        self._changes: dict[Configuration, frozenset[Choice]] = {}
        self._placers: dict[Configuration, Placer] = {}
        self._explored: set[frozenset[Choice]] = set()
        rough_ms = self._placer(self._current).plain(must_fit=False)[0].rough_ms
        self._rough_scale = min(1.0, planner.time.measured_ms / rough_ms) * (1 - _FORMULA_ERROR)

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
        variants, looked_at = Variants(self._planner, vary, self._devices), []
        for pipeline in sorted(variants.pipelines(), key=lambda each: self._placer(each).time.least_ms()):
            promising = self._promising(pipeline, variants, vary)
            if predicted := self.predict(promising[:_FIRST_LOOK]):
                looked_at.append(_Pipeline(min(predicted, key=self._rank), promising))
        looked_at.sort(key=lambda each: each.best.step_ms.value)
        for best, promising in looked_at[:_BEST_PIPELINES]:
            if best.step_ms.value <= self._time_to_beat_ms(vary) * (1 + _NEAR_THE_BEST):
                self._improve(min(self.predict(promising[:_CLOSE_LOOK]), key=self._rank), variants, vary)

    def predict(self, configurations: Iterable[Configuration]) -> list[Prediction]:
        """Without those that the stack or a model refuses."""
        asked = list(dict.fromkeys(configurations))
        new = [each for each in asked if each not in self._predictions]
        self._predictions.update(dict.fromkeys(new))
        try:
            predicted = self._planner.predict([each for each in new if self._planner.accepts(each)])
        except Refusal:  # The time model cannot tell about that pipeline, and a call is about one.
            predicted = []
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

    def _rank(self, prediction: Prediction) -> tuple[bool, bool, float]:
        """Where nothing is surely faster yet, the slow end of the range must come down first."""
        if self.is_advisable(prediction):
            return False, False, prediction.step_ms.value
        return True, not self._planner.is_safe(prediction), prediction.step_ms.high

    def _time_to_beat_ms(self, vary: frozenset[Choice]) -> float:
        best = next(filter(self.is_advisable, self.predictions(vary)), None)
        if best is not None:
            return best.step_ms.value
        return math.inf if self._must_change else self._planner.time.measured_ms

    def _placer(self, configuration: Configuration) -> Placer:
        if configuration not in self._placers:
            self._placers[configuration] = Placer(self._planner, configuration)
        return self._placers[configuration]

    def _promising(
        self, pipeline: Configuration, variants: Variants, vary: frozenset[Choice]
    ) -> list[Configuration]:
        """Those that fit, in the order in which to predict them."""
        most_ms = self._time_to_beat_ms(vary) / self._rough_scale
        first_look, others = [], []
        for is_sharded in variants.shardings(pipeline):
            sharded = replace(pipeline, distributed_optimizer=is_sharded)
            ranked = sorted(self._that_fit(sharded, variants, vary, most_ms), key=lambda each: each.rough_ms)
            first_look += ranked[:1]
            others += ranked[1:]
        # The best that simpler flags can spell may be as good as the best of all.
        others.sort(key=lambda each: (not each.is_best_of_rule, each.rough_ms))
        ranked = first_look + others
        return list(dict.fromkeys(each.configuration for each in ranked if each.rough_ms <= most_ms))

    def _that_fit(
        self, pipeline: Configuration, variants: Variants, vary: frozenset[Choice], most_ms: float
    ) -> list[Ranked]:
        """With more and more recomputation, until memory no longer stands in the way."""
        found: list[Ranked] = []
        is_enough = False
        for recomputation in variants.recomputations(pipeline):
            # The recorded one has the narrowest range, so it may be the only one that is surely faster.
            is_recorded = recomputation == self._current.recomputation
            if is_enough and not is_recorded:
                continue
            configuration = variants.accepted(replace(pipeline, recomputation=recomputation))
            if configuration is None or (placer := self._placer(configuration)).time.least_ms() > most_ms:
                continue
            fitting = self._placed(placer, vary, must_fit=True)
            found += fitting
            least_ms = min((each.rough_ms for each in fitting), default=math.inf)
            if fitting or (is_recorded and pipeline.stages == self._current.stages):
                quickest = min(self._placed(placer, vary, must_fit=False), key=lambda each: each.rough_ms)
                # One recomputed layer may cost less than a part of every layer.
                is_enough = least_ms <= quickest.rough_ms and recomputation != _SELECTIVE
                if is_recorded and quickest.rough_ms < min(least_ms, most_ms):
                    self.predict([quickest.configuration])  # So that the reader can learn why it is left out.
            if found and recomputation.method is RecomputeMethod.UNIFORM:
                is_enough = True
        return found

    def _placed(self, placer: Placer, vary: frozenset[Choice], must_fit: bool) -> list[Ranked]:
        return placer.plain(must_fit) + (placer.best(must_fit) if Choice.SPLIT in vary else [])

    def _improve(self, best: Prediction, variants: Variants, vary: frozenset[Choice]) -> None:
        """The formula knows nothing of transfers or gradients, so the last moves follow the predictions."""
        for _ in range(_MOST_ROUNDS):
            own = best.configuration
            near = list(self.without_one_change(own))
            if Choice.OVERLAP in vary:
                near += [replace(own, overlaps=own.overlaps ^ {each}) for each in variants.overlaps(own)]
            if Choice.SPLIT in vary:
                near += [each.configuration for each in self._placer(own).near()]
            allowed = [each for each in self.predict(near) if self.changes(each) <= vary]
            best = min([best, *allowed], key=self._rank)
            if best.configuration == own:
                return
