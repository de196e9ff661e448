"""`compare`: what changed between two runs."""

from __future__ import annotations

import argparse
import contextlib
import json

from mindspeed_perf.cli import reading
from mindspeed_perf.schema.errors import UserError

_STATUS_OF_RESULT = {"passed": 0, "failed": 3, "inconclusive": 5}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the run directory or trace file to compare against")
    parser.add_argument("b", metavar="B", help="the one with the change; it may be the same run")
    reading.add_window(parser)
    for label in "AB":
        parser.add_argument(
            f"--steps-{label.lower()}",
            metavar="FIRST:LAST",
            type=reading.window,
            help=f"the steps of {label}, in place of --steps",
        )
    parser.add_argument(
        "--fail-above",
        metavar="PERCENT",
        type=_percent,
        help="exit with 3 if B's throughput is lower by more than this and beyond noise, "
        "and with 5 if that can be neither shown nor excluded, or B is down",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")


_percent = reading.number(
    lambda percent: 0 <= percent < 100, "a percentage from 0 to below 100, such as 5 or 2.5", "%"
)


@reading.without_collections()
@reading.with_progress()
def execute(options: argparse.Namespace) -> int:
    from mindspeed_perf.analysis.compared_parts import compare_parts
    from mindspeed_perf.analysis.comparison import compare
    from mindspeed_perf.analysis.gate import judge_gate
    from mindspeed_perf.analysis.sources.opening import open_run
    from mindspeed_perf.report.comparison.markdown import markdown
    from mindspeed_perf.report.comparison.terminal import show
    from mindspeed_perf.report.json_output import comparison_json

    runs, rows = [], []
    for label, folder, own_steps in (("A", options.a, options.steps_a), ("B", options.b, options.steps_b)):
        steps = own_steps or options.steps
        try:
            runs.append(open_run([folder], steps))
            rows.append(runs[-1].rows(steps))
        except UserError as error:
            raise UserError(f"{label}: {error}") from error
    sides = runs[0], rows[0], runs[1], rows[1]
    comparison = compare(*sides)
    parts = compare_parts(comparison, *sides)
    gate = None if options.fail_above is None else judge_gate(comparison, options.fail_above / 100)
    with contextlib.nullcontext() if gate is None else reading.ignoring_a_closed_pipe():
        if options.json:
            print(json.dumps(comparison_json(comparison, parts, gate), indent=2))
        elif options.markdown:
            print(markdown(comparison, parts, gate))
        else:
            show(comparison, parts, gate)
    return 0 if gate is None else _STATUS_OF_RESULT[gate.result.value]
