"""How an environment variable is read and checked, and the few that belong to no single feature."""

from __future__ import annotations

import os
from typing import Any, Callable, NamedTuple

from mindspeed_perf.schema.errors import SettingError, UserError

_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}


class Setting(NamedTuple):
    variable: str
    default: Any
    accepted: str
    parse: Callable[[str], Any]
    #: More help for a bad value, worked out only when there is one.
    advice: Callable[[], str] | None = None

    def read(self) -> Any:
        """The value in force. Unset and empty both mean the default."""
        text = os.environ.get(self.variable, "")
        if not text.strip():
            return self.default
        try:
            return self.parse(text.strip())
        except (KeyError, ValueError) as error:
            cause = f" ({error})" if isinstance(error, UserError) else ""
            advice = "" if self.advice is None else f". {self.advice()}"
            message = f"{self.variable}={text!r} is not accepted{cause}; use {self.accepted}{advice}"
            raise SettingError(message) from None


def switch(variable: str, default: bool) -> Setting:
    return Setting(variable, default, "1 or 0", lambda text: _SWITCH_WORDS[text.lower()])


def choice(variable: str, *words: str) -> Setting:
    """The first word is the default."""
    by_word = {word: word for word in words}
    return Setting(variable, words[0], "one of " + ", ".join(words), lambda text: by_word[text.lower()])


def number(variable: str, default: float | None, kind: type, least: float, most: float, unit: str) -> Setting:
    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most:
            raise ValueError(text)
        return value

    return Setting(variable, default, f"a number of {unit} from {least:g} to {most:g}", parse)


ENABLED = switch("MINDSPEED_PERF", True)
STALL_S = number("MINDSPEED_PERF_STALL_S", 120, float, 0.1, 1e6, "seconds")
#: How `verify` speaks to the job that it starts. No user sets it.
VERIFY_FOLDER = Setting("MINDSPEED_PERF_VERIFY_FOLDER", None, "a folder", str)
