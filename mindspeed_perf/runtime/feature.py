"""What a feature is. CONTRIBUTING.md says how to add one."""

from __future__ import annotations

from typing import ClassVar, Protocol

from mindspeed_perf.runtime.guard import SKIPPED, Guard
from mindspeed_perf.runtime.hooks import Hook
from mindspeed_perf.runtime.settings import Setting
from mindspeed_perf.runtime.signals import Signals


class FeatureHost(Protocol):
    """What a feature may ask of the session."""

    signals: Signals
    settings: tuple[Setting, ...]

    def is_on(self, name: str) -> bool: ...


class Feature(Guard):
    """Owns its settings, state, hooks and teardown. The session calls these methods in this order.

    The patch's import loads every feature's module, so none may import torch at its top.
    """

    #: Its key in `status()`.
    key: ClassVar[str]
    settings: ClassVar[tuple[Setting, ...]] = ()
    #: Whether it listens to the signals of steps and phases, and so needs the loop's hooks.
    follows_steps: ClassVar[bool] = False
    #: Whether it needs a span for each of Megatron's timers, also for those above the log level.
    needs_every_span: ClassVar[bool] = False
    needs_megatron: ClassVar[bool] = True

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(self.key, SKIPPED, "mindspeed_perf.patch has not been imported")
        self.session = session

    @classmethod
    def why_off(cls) -> str | None:
        """The reason, if the settings turn it off."""
        return None

    def start(self) -> None:
        """At the patch's import, before torch or Megatron may be touched."""

    def connect(self, signals: Signals) -> None:
        """Listen to the loop. Called once Megatron loads, or the job marks a step of its own."""

    def hooks(self) -> list[Hook]:
        return []

    def describe(self) -> str:
        """How the start-up line names it."""
        return self.name

    def announcement(self) -> str | None:
        """A part of its own at the end of that line."""
        return None
