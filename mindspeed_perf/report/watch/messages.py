"""What the watch says about itself: its alerts, and the outputs that fail."""

from __future__ import annotations

import contextlib
import sys

from mindspeed_perf.report.watch.texts import now_text, one_line


class Messages:
    def __init__(self) -> None:
        self.latest: str | None = None

    def tell(self, sentence: str) -> None:
        """Any thread may call it."""
        self.latest = line = f"{now_text()} {one_line(sentence)}"
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()
