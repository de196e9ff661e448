"""`verify`: run the user's launch command with the package off and on, and compare."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from mindspeed_perf.runtime import session
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.verify import checkpoints, wording
from mindspeed_perf.verify.masking import Masker
from mindspeed_perf.verify.verification import Verdict, Verification

_EXIT_STATUS = {Verdict.PASSED: 0, Verdict.MISMATCH: 1, Verdict.NOT_VERIFIED: 2}
_TIME_TO_OBJECT_S = 10
_PROGRESS_EVERY_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [--rounds N] -- COMMAND..."
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--rounds", metavar="N", type=int, default=1, help="runs with the package on, each between two off"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="a short launch; no shell reads it"
    )


def execute(options: argparse.Namespace) -> int:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        raise UserError("name the launch command: mindspeed-perf verify -- COMMAND...")
    if options.rounds < 1:
        raise UserError(f"cannot verify in {options.rounds} rounds: give --rounds 1 or more")
    for setting in session.SETTINGS:
        setting.read()  # Or a bad one would show only in the second run.
    warnings, masker = checkpoints.warnings(words), Masker(words)
    try:
        _warn(warnings)
        folder = Path(tempfile.mkdtemp(prefix="mindspeed-perf-verify-")).resolve()
        _say(f"logs and recordings go to {folder}")
        result = Verification(words, options.rounds, folder, _Progress().show).run()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except UserError as error:
        raise UserError(masker.text(str(error))) from None
    render = wording.as_json if options.json else wording.as_text
    print(render(result, warnings, masker))
    return _EXIT_STATUS[result.verdict]


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        _say(f"warning: {warning}")
    if warnings and sys.stderr.isatty():
        _say(f"starting in {_TIME_TO_OBJECT_S} s; Ctrl-C stops")
        time.sleep(_TIME_TO_OBJECT_S)


class _Progress:
    """Says each new stage at once, and the news after its colon every few seconds."""

    def __init__(self) -> None:
        self._stage = ""
        self._said_s = 0.0

    def show(self, text: str) -> None:
        stage = text.partition(":")[0]
        if stage != self._stage or time.monotonic() - self._said_s > _PROGRESS_EVERY_S:
            self._stage, self._said_s = stage, time.monotonic()
            _say(text)


def _say(text: str) -> None:
    print(f"verify: {text}", file=sys.stderr, flush=True)
