"""Finds the few configurations that are worth a restart."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Collection, NamedTuple

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.changes import Choice as Choice
from mindspeed_perf.analysis.planning.explorer import LEAST_GAIN, Explorer
from mindspeed_perf.analysis.planning.left_out import (
    ListedToFit,
    MayBeFaster,
    MayNotFit,
    NothingFits,
    SuitsEveryBatchSize,
)
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.stacks.configuration.consequences import NumbersChange
from mindspeed_perf.stacks.configuration.growing_batch import has_ramp_or_schedule

EVERY_CHOICE = frozenset(Choice)
#: Step times within this share count as equal, and the smaller change wins.
TIE = 0.005


class SearchResult(NamedTuple):
    candidates: list[Prediction]
    notes: list[Note]


def search(
    planner: Planner, vary: Collection[Choice] = EVERY_CHOICE, devices: int | None = None, most: int = 5
) -> list[Prediction]:
    """The best first. Each fits, and is faster even at the slow end of its range.

    A job that is short of memory, or moves to another number of devices, gets slower ones too.
    """
    return _Search(planner, vary, devices).shortlist(most)


def search_with_notes(
    planner: Planner, vary: Collection[Choice] = EVERY_CHOICE, devices: int | None = None, most: int = 5
) -> SearchResult:
    """The same, with what was left out and why."""
    found = _Search(planner, vary, devices)
    listed = found.shortlist(most)
    return SearchResult(listed, found.notes(listed))


class _Search:
    def __init__(self, planner: Planner, vary: Collection[Choice], devices: int | None) -> None:
        self._planner, self._current = planner, planner.configuration
        self._keeps_devices = devices in (None, planner.job.run.layout.world_size)
        is_short = planner.memory.is_short or planner.current.fit is Fit.NO
        self._must_change = is_short or not self._keeps_devices
        self._explorer = Explorer(planner, devices, self._must_change)
        self._asked = self._vary = frozenset(vary)
        if not planner.time.knows_micro_batch_sizes:
            self._vary -= {Choice.MICRO_BATCH}
        self._explorer.explore(self._vary)
        if self._must_change and not self._advisable():
            self._vary = self._asked  # Nothing fits, so also try micro-batch sizes whose speed is unknown.
            self._explorer.explore(self._vary)
        if self._explorer.refusal and not self._keeps_devices and not self._explorer.predictions(self._vary):
            raise self._explorer.refusal

    def shortlist(self, most: int) -> list[Prediction]:
        if not (advisable := self._advisable()):
            return []
        # The best without each of its changes, and the best with each choice alone.
        for choice in Choice if most > 1 else ():
            if choice in self._explorer.changes(advisable[0]):
                self._explorer.explore(self._vary - {choice})
            if choice in self._vary:
                self._explorer.explore(frozenset([choice]))
        checked: list[Prediction] = []
        while (listed := self._different(most)) != checked:
            for each in listed:
                self._explorer.predict(self._explorer.without_one_change(each.configuration))
            checked = listed
        return listed

    def notes(self, listed: list[Prediction]) -> list[Note]:
        notes: list[Note] = []
        if self._must_change and not listed:
            notes.append(NothingFits())
        elif self._must_change and self._keeps_devices:
            notes.append(ListedToFit())
        options = self._planner.job.options
        if has_ramp_or_schedule(options) and not options.resumes_at_full_batch:
            notes.append(SuitsEveryBatchSize())
        least_gain = LEAST_GAIN + (listed[0].gain.value if listed else 0)
        faster = [each for each in self._explorer.predictions(self._vary) if each.gain.value >= least_gain]
        if unsafe := [each for each in faster if each.gain.low > 0 and not self._planner.is_safe(each)]:
            notes.append(MayNotFit(min(unsafe, key=lambda each: each.fit is Fit.NO)))
        unsure = [each for each in faster if each.gain.low <= 0 and self._planner.is_safe(each)]
        if unsure and not self._must_change:
            notes.append(MayBeFaster(self._simplest(unsure)))
        if Choice.MICRO_BATCH in self._asked - self._vary and not self._must_change:
            notes += map(MayBeFaster, self._other_micro_batch_size())
        return notes

    def _other_micro_batch_size(self) -> list[Prediction]:
        """The neighbour that may gain more, if it fits."""
        now = self._current.micro_batch_size
        others = [replace(self._current, micro_batch_size=size) for size in (now // 2, now * 2) if size]
        safe = filter(self._planner.is_safe, self._explorer.predict(others))
        hopeful = [each for each in safe if each.gain.high >= LEAST_GAIN]
        return sorted(hopeful, key=lambda each: -each.gain.high)[:1]

    def _advisable(self) -> list[Prediction]:
        return list(filter(self._explorer.is_advisable, self._explorer.predictions(self._vary)))

    def _different(self, most: int) -> list[Prediction]:
        """The best, then the best that are easier to try, then the best that change other things."""
        advisable, changes = self._advisable(), self._explorer.changes
        best = self._simplest(advisable)
        by_kind = {self._kind(best): best}
        fastest_of_kind = {self._kind(each): each for each in reversed(advisable)}
        for fastest in sorted(fastest_of_kind.values(), key=lambda each: each.step_ms.value):
            stages = (fastest.configuration.stages, self._current.stages)
            simplest = self._simplest(
                [
                    each
                    for each in advisable
                    if changes(each) <= changes(fastest) and each.configuration.stages in stages
                ]
            )
            if simplest.step_ms.value >= best.step_ms.value:
                by_kind.setdefault(self._kind(simplest), simplest)
        ranked = sorted(by_kind.values(), key=lambda each: each.step_ms.value)
        easier: tuple[Callable[[Prediction], bool], ...] = (
            lambda each: not each.consequences.convert_checkpoint,
            lambda each: each.consequences.changes_numbers is NumbersChange.NONE,
            lambda each: len(changes(each)) <= 1,
            lambda each: each.configuration.stages == self._current.stages,
        )
        # Where slower ones are listed too, the best may have a wide range.
        surest = min(ranked, key=lambda each: each.step_ms.high) if best.gain.low <= 0 else best
        wanted = [best, surest, *(next(filter(is_easier, ranked), best) for is_easier in easier), *ranked]
        chosen = list(dict.fromkeys(each.configuration for each in wanted))[:most]
        return [each for each in ranked if each.configuration in chosen]

    def _kind(self, prediction: Prediction) -> object:
        return self._explorer.changes(prediction), prediction.configuration.stages, prediction.consequences

    def _simplest(self, quickest_first: list[Prediction]) -> Prediction:
        """The smallest change among those that tie with the quickest."""
        most_ms = quickest_first[0].step_ms.value * (1 + TIE)
        return min((each for each in quickest_first if each.step_ms.value <= most_ms), key=self._size)

    def _size(self, prediction: Prediction) -> tuple[int, ...]:
        configuration, flags = prediction.configuration, prediction.flags
        return (
            len(self._explorer.changes(prediction)),
            prediction.consequences.convert_checkpoint,
            len(configuration.overlaps ^ self._current.overlaps),
            abs(configuration.chunks - self._current.chunks),
            # A number is easier to read and to keep up than a list.
            sum(not word.isdecimal() and not word.startswith("--") for word in flags.add),
        )
