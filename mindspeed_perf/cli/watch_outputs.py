"""What `watch` feeds besides the screen: the alert command, a node-exporter file and `/metrics`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import time
from typing import TYPE_CHECKING, Callable, Iterator, Protocol, Sequence

from mindspeed_perf.cli import alert_command, reading
from mindspeed_perf.schema.errors import UserError

if TYPE_CHECKING:
    from mindspeed_perf.analysis.live.snapshot import Snapshot

_ALERT_AFTER_S = 60.0
_LONG_WAIT_FACTOR = 10
# A requeue script may stop the watch too, and gets time to finish. Ctrl-C should not wait for long.
_PATIENCE_WHEN_STOPPED_S = 3.0


class Output(Protocol):
    def update(self, snapshot: Snapshot) -> None: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-alert",
        metavar="COMMAND",
        help="run this when the verdict worsens or recovers, or a new cause or suspect appears; "
        "it gets the alert as JSON on standard input, and no shell",
    )
    parser.add_argument(
        "--alert-after",
        metavar="SECONDS",
        type=reading.number(lambda seconds: seconds >= 0, "a number of seconds, such as 60"),
        help=f"how long a state must last before its alert; {_LONG_WAIT_FACTOR} times as long in start-up, "
        f"checkpoints and evaluations (default: {_ALERT_AFTER_S:g})",
    )
    parser.add_argument(
        "--prometheus-file", metavar="FILE", help="keep the metrics in this file, for node-exporter"
    )
    parser.add_argument(
        "--listen",
        metavar="[HOST:]PORT",
        type=_address,
        help="serve /metrics for Prometheus, on loopback unless a host is given",
    )


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(?:\[([^\[\]]+)\]|([^:\[\]]*)):)?([0-9]{1,5})", text.strip())
    if match is None or int(match[3]) > 65535:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a port or an address such as 9109, 0.0.0.0:9109 or [::1]:9109"
        )
    return match[1] or match[2] or "127.0.0.1", int(match[3])


@contextlib.contextmanager
def open_outputs(
    options: argparse.Namespace, folders: Sequence[str], tell: Callable[[str], None]
) -> Iterator[list[Output]]:
    """`tell` gets a sentence for each alert and each failure, also from another thread."""
    from mindspeed_perf.report.wording import printable

    def tell_safely(message: str) -> None:
        with contextlib.suppress(OSError):  # A closed terminal must not cost an alert.
            tell(printable(message))

    run_name = ",".join(sorted(map(os.path.abspath, folders)))
    if options.launch:
        run_name += f"@{options.launch}"
    with contextlib.ExitStack() as stack:
        outputs: list[Output] = []
        if options.on_alert is not None:
            outputs.append(stack.enter_context(_alerts(options, run_name, tell_safely)))
        if options.prometheus_file is not None or options.listen is not None:
            if importlib.util.find_spec("prometheus_client") is None:
                raise UserError("metrics need the `report` extra: pip install prometheus-client")
            from mindspeed_perf.report.prometheus.exporter import Exporter

            exporter = Exporter(run_name, options.prometheus_file, options.listen, tell_safely)
            outputs.append(stack.enter_context(contextlib.closing(exporter)))
        yield outputs


@contextlib.contextmanager
def _alerts(options: argparse.Namespace, run_name: str, tell: Callable[[str], None]) -> Iterator[Output]:
    from mindspeed_perf.analysis.alerts import AlertTracker, Waits
    from mindspeed_perf.report.alerts import alert_json

    words = alert_command.command_words(options.on_alert)
    if operators := alert_command.shell_operators(words):
        tell(f"--on-alert uses no shell, so {operators[0]!r} is passed to {words[0]} as plain text.")
    after_s = _ALERT_AFTER_S if options.alert_after is None else options.alert_after
    usual_s = 0.0 if options.once and options.alert_after is None else after_s
    tracker = AlertTracker(Waits(usual_s, _LONG_WAIT_FACTOR * after_s), single_look=options.once)
    command = alert_command.AlertCommand(words, tell)

    class Alerts:
        def update(self, snapshot: Snapshot) -> None:
            if alert := tracker.update(snapshot, time.monotonic()):
                described = alert_json(alert, run_name)
                command.send(described)
                tell(f"Alert ({described['event']}, {described['phase']}): {described['verdict_sentence']}")

    patience_s = _PATIENCE_WHEN_STOPPED_S
    try:
        yield Alerts()
        if options.once:
            patience_s += alert_command.TIME_LIMIT_S
    finally:
        command.close(patience_s)
