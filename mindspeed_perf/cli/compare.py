"""`compare`: what changed between two runs."""

from __future__ import annotations

import argparse
import json

from mindspeed_perf.cli import reading
from mindspeed_perf.schema.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the run directory or trace file to compare against")
    parser.add_argument("b", metavar="B", help="the one with the change")
    reading.add_window(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


@reading.with_progress()
def execute(options: argparse.Namespace) -> int:
    from mindspeed_perf.analysis.comparison import compare
    from mindspeed_perf.analysis.sources.opening import open_run
    from mindspeed_perf.report.comparison import show
    from mindspeed_perf.report.json_output import comparison_json

    runs, rows = [], []
    for label, folder in (("A", options.a), ("B", options.b)):
        try:
            runs.append(open_run([folder], options.steps))
            rows.append(runs[-1].rows(options.steps))
        except UserError as error:
            raise UserError(f"{label}: {error}") from error
    comparison = compare(runs[0], rows[0], runs[1], rows[1])
    if options.json:
        print(json.dumps(comparison_json(comparison), indent=2))
    else:
        show(comparison)
    return 0
