"""The commit of a package that runs from a git checkout, read from git's files with no subprocess."""

from __future__ import annotations

import re
from pathlib import Path

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def commit_of(package_folder: str) -> str | None:
    """Only where the package lies at the top of the checkout.

    An installed copy may lie deep inside some other project's checkout, whose commit says nothing of it.
    """
    try:
        commit = _head(Path(package_folder).resolve().parent / ".git")
    except (OSError, ValueError):
        return None
    return commit if commit and _COMMIT.fullmatch(commit) else None


def _head(git: Path) -> str | None:
    if git.is_file():  # A submodule or a worktree.
        git = git.parent / _read(git).partition("gitdir: ")[2]
    head = _read(git / "HEAD")
    branch = head.partition("ref: ")[2]
    if not branch:
        return head
    if (git / "commondir").is_file():
        git = git / _read(git / "commondir")
    if (git / branch).is_file():
        return _read(git / branch)
    for line in _read(git / "packed-refs").splitlines():
        commit, _, name = line.partition(" ")
        if name == branch:
            return commit
    return None


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="surrogateescape").strip()
