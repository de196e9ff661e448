"""Every environment variable that we read, parsed and checked in one place."""

from __future__ import annotations

import os
from typing import Any, Callable, NamedTuple

from mindspeed_perf.core_list import parse_core_list
from mindspeed_perf.errors import SettingError, UserError

#: MindSpeed-LLM's labels, and the Megatron release that each runs on. They are not ordered.
ML_VERSIONS = {
    "1.0": (0, 4),
    "1.1": (0, 6),
    "1.2": (0, 6),
    "1.0.0": (0, 6),
    "2.0.0": (0, 8),
    "2.1.0": (0, 8),
    "2.2.0": (0, 12),
    "2.3.0": (0, 12),
    "26.0.0": (0, 12),
    "26.1.0": (0, 12),
}
_LONGEST_GC_INTERVAL = 10**9
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}


class Setting(NamedTuple):
    variable: str
    default: Any
    accepted: str
    parse: Callable[[str], Any]

    def read(self) -> Any:
        """The value in force. Unset and empty both mean the default."""
        text = os.environ.get(self.variable, "")
        if not text.strip():
            return self.default
        try:
            return self.parse(text.strip())
        except (KeyError, ValueError) as error:
            cause = f" ({error})" if isinstance(error, UserError) else ""
            raise SettingError(
                f"{self.variable}={text!r} is not accepted{cause}; use {self.accepted}"
            ) from None


def _switch(variable: str, default: bool) -> Setting:
    return Setting(variable, default, "1 or 0", lambda text: _SWITCH_WORDS[text.lower()])


def _choice(variable: str, *words: str) -> Setting:
    return Setting(
        variable, words[0], "one of " + ", ".join(words), lambda text: words[words.index(text.lower())]
    )


def _number(
    variable: str, default: float | None, kind: type, least: float, most: float, unit: str
) -> Setting:
    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most:
            raise ValueError(text)
        return value

    return Setting(variable, default, f"a number of {unit} from {least:g} to {most:g}", parse)


def _parse_ml_version(text: str) -> str | None:
    label = text.lower()
    if label == "auto":
        return None
    if label.startswith("v"):
        label = label[1:]
    # In this order, because 1.0 and 1.0.0 are different releases.
    for spelling in (label, label + ".0"):
        if spelling in ML_VERSIONS:
            return spelling
    raise ValueError(text)


def _parse_cores(text: str) -> str | list[set[int]] | None:
    if text.lower() in ("auto", "all"):
        return "auto" if text.lower() == "auto" else None
    return [parse_core_list(part) for part in text.rstrip(";").split(";")]


def _parse_gc(text: str) -> str | int | None:
    if text.lower() in ("auto", "off"):
        return "auto" if text.lower() == "auto" else None
    if not 0 <= int(text) <= _LONGEST_GC_INTERVAL:
        raise ValueError(text)
    return int(text) or None


ENABLED = _switch("MINDSPEED_PERF", True)
ML_VERSION = Setting("ML_VERSION", None, "auto or one of " + ", ".join(ML_VERSIONS), _parse_ml_version)
EVENTS = _number("MINDSPEED_PERF_EVENTS", 16384, int, 4, 32768, "events")
CLEAN = _choice("MINDSPEED_PERF_CLEAN", "auto", "always", "off")
CLEAN_SMALL_GIB = _number("MINDSPEED_PERF_CLEAN_SMALL_GIB", 8, float, 0, 65536, "GiB")
CLEAN_FREE_GIB = _number("MINDSPEED_PERF_CLEAN_FREE_GIB", 2, float, 0, 65536, "GiB")
CLEAN_CACHE_GIB = _number("MINDSPEED_PERF_CLEAN_CACHE_GIB", 0.5, float, 0, 65536, "GiB")
VIRTUAL_VRAM_SIZE = _number("VIRTUAL_VRAM_SIZE", None, float, 0, 65536, "GiB")
CORES = Setting(
    "MINDSPEED_PERF_CORES", None, "auto, a core list, or one for each rank joined by ;", _parse_cores
)
RECORD = _switch("MINDSPEED_PERF_RECORD", True)
DIR = Setting("MINDSPEED_PERF_DIR", None, "a folder", os.path.expanduser)
DISK_MB = _number("MINDSPEED_PERF_DISK_MB", 256, float, 0, 1e6, "MiB")
STALL_S = _number("MINDSPEED_PERF_STALL_S", 120, float, 0.1, 1e6, "seconds")
MARKERS = _switch("MINDSPEED_PERF_MARKERS", False)
GC = Setting(
    "MINDSPEED_PERF_GC",
    None,
    f"auto, off, or a whole number of steps up to {_LONGEST_GC_INTERVAL:g}",
    _parse_gc,
)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Setting))

#: How `verify` speaks to the job that it starts. Not in ALL, since no user sets it.
VERIFY_FOLDER = Setting("MINDSPEED_PERF_VERIFY_FOLDER", None, "a folder", str)
