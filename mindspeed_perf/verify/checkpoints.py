"""Finds the flags by which a command would save or resume checkpoints."""

from __future__ import annotations

import os
import re
import shutil
from typing import Sequence

from mindspeed_perf.stacks.checkpoint_flags import EFFECTS

_FLAG = re.compile(rf"(?<![\w-])({'|'.join(EFFECTS)})(?![\w-])")
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*")
_SCRIPT_NAME = re.compile(r"[\w./+-]+\.(?:ba)?sh\b")
_SHEBANG = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\b")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_MOST_CHARACTERS = 2**20


def warnings(words: Sequence[str]) -> list[str]:
    texts = {"the command": " ".join(words)}
    names = [shutil.which(words[0]) or words[0], *words[1:], *_SCRIPT_NAME.findall(texts["the command"])]
    given_to_shell = {word for before, word in zip(words, words[1:]) if os.path.basename(before) in _SHELLS}
    seen = set()
    while names:
        name = names.pop(0)
        if not os.path.isfile(name) or os.path.realpath(name) in seen:
            continue
        seen.add(os.path.realpath(name))
        text = _read(name)
        if name in given_to_shell or name.endswith((".sh", ".bash")) or _SHEBANG.match(text):
            texts[name] = _COMMENT.sub("", text)
            for inner in _SCRIPT_NAME.findall(texts[name]):
                # The second form is for `$(dirname "$0")/common.sh`.
                names += [inner, os.path.join(os.path.dirname(name), inner.lstrip("/"))]
    return [
        f"{place} has {flag}: {EFFECTS[flag]}."
        for place, text in texts.items()
        for flag in dict.fromkeys(_FLAG.findall(text))
    ]


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(_MOST_CHARACTERS)
    except OSError:
        return ""
