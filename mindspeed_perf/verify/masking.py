"""Keeps keys and tokens out of text that is meant for a bug report."""

from __future__ import annotations

import re
from typing import Sequence

MASK = "***"
# Whole parts of a name, so that --tokenizer-type and --max-tokens stay readable.
_TELLING_PART = r"(?:(?:api|access)?(?:key|token)|secret|password|passwd|credentials?|auth)"
_NAME = rf"(?:[a-z0-9]+[-_.])*{_TELLING_PART}(?:[-_][a-z0-9]+)*"
_VALUE = r"""("[^"]*"|'[^']*'|[^\s"']+)"""
_FLAG = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"(-*{_NAME}=)(.+)", re.IGNORECASE | re.DOTALL)
_IN_TEXT = (
    re.compile(rf"((?<![\w-])--?{_NAME} +)(?!--){_VALUE}", re.IGNORECASE),
    # Megatron lists its arguments as `name ....... value`.
    re.compile(rf"((?<![\w-])-*{_NAME}(?:=| \.{{3,}} )){_VALUE}", re.IGNORECASE),
    re.compile(r"(://)([^\s/@]+)(?=@)"),
    re.compile(r"()\b((?:hf_|ghp_|github_pat_|sk-)[\w-]{16,})"),
)
# A shorter value would be found in every other word.
_SHORTEST_SOUGHT = 6


class Masker:
    """Masks a command's secrets, in the command and wherever else they are repeated."""

    def __init__(self, words: Sequence[str]) -> None:
        self._secrets: set[str] = set()
        self.command = [self._word(before, word) for before, word in zip(["", *words], words)]

    def text(self, text: str) -> str:
        for pattern in _IN_TEXT:
            text = pattern.sub(lambda found: found[1] + self._hide(found[2]), text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def _word(self, before: str, word: str) -> str:
        if _FLAG.fullmatch(before) and not word.startswith("--"):
            return self._hide(word)
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment and before != "-c":  # After -c comes a whole command line.
            return assignment[1] + self._hide(assignment[2])
        return self.text(word)

    def _hide(self, value: str) -> str:
        if len(value.strip("\"'")) >= _SHORTEST_SOUGHT:
            self._secrets.add(value.strip("\"'"))
        return MASK
