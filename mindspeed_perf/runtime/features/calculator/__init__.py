"""One microbatch calculator on every release: a shim over Megatron's builder, and the one in use."""

from __future__ import annotations

import functools
import inspect
from types import SimpleNamespace
from typing import Any, Callable

from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.features.calculator import megatron
from mindspeed_perf.runtime.guard import SKIPPED
from mindspeed_perf.runtime.hooks import Hook, hooks_at
from mindspeed_perf.runtime.settings import Setting
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.stacks import calculators, job_state, releases
from mindspeed_perf.stacks.batch_sizes import BatchSizes

NO_CALCULATOR = "this Megatron has no calculator; the built-in one is used"
ML_VERSION = Setting(
    "ML_VERSION",
    None,
    "auto or one of " + ", ".join(releases.ML_VERSIONS),
    releases.parse_ml_version,
    advice=lambda: releases.advice(releases.installed()),
)


class Calculator(Feature):
    key = "microbatches"
    settings = (ML_VERSION,)

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        #: The one in use, where Megatron has no global to hold it.
        self.rebuilt: Any = None
        self.last_built: Any = None
        #: A calculator, and the consumed samples that it was last moved to.
        self.last_update: tuple[Any, int] = (None, 0)
        #: To tell which of Megatron's arguments the job has edited since.
        self.start_up_arguments: dict[str, Any] = {}
        self._found: releases.Installed | None = None

    def connect(self, signals: Signals) -> None:
        self._found = releases.installed()
        releases.check_ml_version(ML_VERSION.read(), self._found)
        if self._found is None or not self._found.has_module(self._found.layout.builder_module):
            self.set(SKIPPED, NO_CALCULATOR)

    def hooks(self) -> list[Hook]:
        if self._found is None:
            return []
        layout = self._found.layout
        return [
            *hooks_at(layout.builder_targets, [self], self._wrap_builder),
            *hooks_at(layout.rampup_dropping_targets, [self], self._wrap_configurer),
        ]

    def _wrap_builder(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def shim(*args: Any, **kwargs: Any) -> Any:
            found = self.attempt(releases.installed)
            # Again here, in case someone swallowed the error that Megatron's import raised.
            releases.check_ml_version(ML_VERSION.read(), found)
            calculator = original(*args, **kwargs)
            self.attempt(self._after_build, found)
            return calculator

        return shim

    def _wrap_configurer(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            if calculators.asks_for_rampup(given):
                megatron.warn_of_what_is_ignored(self._found, BatchSizes.of(SimpleNamespace(**given)))

        @functools.wraps(original)
        def configure(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.attempt(check, args, kwargs)
            return result

        return configure

    def _after_build(self, found: releases.Installed | None) -> None:
        self.count("builds")
        arguments = job_state.arguments()
        if arguments is None or job_state.calculator() is not None:
            return
        self.start_up_arguments = {name: getattr(arguments, name, None) for name in BatchSizes._fields}
        if found is not None and found.layout.ignores_rampup and job_state.option("rampup_batch_size"):
            sizes = BatchSizes.of(calculators.current_arguments(self.start_up_arguments))
            megatron.warn_of_what_is_ignored(found, sizes)
