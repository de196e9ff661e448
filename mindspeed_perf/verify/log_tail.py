"""The last lines of a torchrun job's output, to show why it failed."""

from __future__ import annotations

import collections


class LogTail:
    def __init__(self, length: int) -> None:
        self.lines: collections.deque[str] = collections.deque(maxlen=length)
        self._launcher_reported = False

    def read(self, line: str) -> None:
        # torchrun's own long account of a failure would push the cause out.
        self._launcher_reported = self._launcher_reported or "failed (exitcode" in line
        if line.strip() and not self._launcher_reported:
            self.lines.append(line.rstrip())
