"""`watch`: follow a running job from outside."""

from __future__ import annotations

import argparse
import contextlib
import io
import select
import sys
import time
from typing import TYPE_CHECKING, Callable

from mindspeed_perf.cli import reading, watch_outputs
from mindspeed_perf.cli.stopping import interrupted_by_signals

if TYPE_CHECKING:
    from mindspeed_perf.analysis.live.snapshot import Snapshot

_DEFAULT_INTERVAL_S = 2.0
_LONGEST_INTERVAL_S = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="RUN", help="a run directory or its parts; it need not exist yet"
    )
    parser.add_argument("--once", action="store_true", help="make one pass, and exit")
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=_interval,
        default=_DEFAULT_INTERVAL_S,
        help="the time from one refresh to the next (default: %(default)g)",
    )
    reading.add_launch(parser)
    reading.add_peak(parser)
    parser.add_argument("--html", metavar="FILE", help="keep the report's page fresh in this file")
    watch_outputs.add_arguments(parser)


_interval = reading.number(
    lambda seconds: 0 < seconds <= _LONGEST_INTERVAL_S, "a number of seconds above 0 and up to a day"
)


def execute(options: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt), interrupted_by_signals() as received:
        follow(options, lambda seconds: bool(received) or _sleep(seconds))
    return 0


def follow(options: argparse.Namespace, wait: Callable[[float], bool]) -> None:
    """`wait(seconds)` passes the time between two refreshes, and returns True to end the watch."""
    reading.require_report_extra()
    from mindspeed_perf.analysis.live.watcher import Watcher

    watcher = Watcher(options.paths, options.launch, options.peak_tflops)
    with contextlib.ExitStack() as stack:
        updates = _open_outputs(options, stack)
        while True:
            began_s = time.monotonic()
            snapshot = watcher.refresh()
            for update in updates:
                update(snapshot)
            # Even after a slow refresh there is a pause, since the job may share this host.
            pause_s = max(began_s + options.interval - time.monotonic(), options.interval / 4)
            if options.once or wait(pause_s):
                return


def _open_outputs(
    options: argparse.Namespace, stack: contextlib.ExitStack
) -> list[Callable[[Snapshot], None]]:
    from mindspeed_perf.report import terminal
    from mindspeed_perf.report.watch.lines import PlainLines
    from mindspeed_perf.report.watch.messages import Messages
    from mindspeed_perf.report.watch.screen import StillScreen, live_screen

    reading.escape_what_stdout_cannot_encode()
    messages = Messages()
    # Alerts and metrics come first, so that a closed pipe cannot cost them.
    outputs = stack.enter_context(watch_outputs.open_outputs(options, options.paths, messages.tell))
    updates: list[Callable[[Snapshot], None]] = [output.update for output in outputs]
    console = terminal.console()
    # rich takes FORCE_COLOR for a terminal, and a log must not fill with redrawn screens.
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        updates.append(PlainLines().update)
    elif options.once:
        updates.append(StillScreen(console).update)
    else:
        updates.append(stack.enter_context(live_screen(console, messages)).update)
    if options.html:
        from mindspeed_perf.report.watch.fresh_page import FreshPage

        page = FreshPage(options.html, ", ".join(options.paths), messages.tell)
        updates.append(stack.enter_context(contextlib.closing(page)).update)
    return updates


def _sleep(seconds: float) -> bool:
    """True once the reader of our pipe has gone. A quiet job gives us no line to fail on."""
    reader_gone = select.poll()
    with contextlib.suppress(io.UnsupportedOperation):
        reader_gone.register(sys.stdout, 0)  # Errors and hang-ups are always reported.
    return bool(reader_gone.poll(seconds * 1e3))
