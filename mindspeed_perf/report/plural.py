"""Singular and plural, for every sentence that counts something."""

from __future__ import annotations


def plural(noun: str, count: float) -> str:
    if count == 1:
        return noun
    return noun + ("es" if noun.endswith(("s", "ch")) else "s")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(noun, count)}"
