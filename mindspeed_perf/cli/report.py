"""`report`: where a run's time went."""

from __future__ import annotations

import argparse
import contextlib
import json

from mindspeed_perf.cli import reading

_STATUS_OF_VERDICT = {"healthy": 0, "degraded": 3, "down": 4, "inconclusive": 5}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="DIR", help="a run directory or its parts, or a public trace file"
    )
    reading.add_window(parser)
    reading.add_launch(parser)
    reading.add_peak(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page that needs no network")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 0 if the job is healthy, 3 if degraded, 4 if down and 5 if inconclusive",
    )


@reading.without_collections()
@reading.with_progress()
def execute(options: argparse.Namespace) -> int:
    from mindspeed_perf.analysis.diagnosis import diagnose
    from mindspeed_perf.analysis.predicted_gains import with_predicted_gains
    from mindspeed_perf.analysis.sources.opening import open_run
    from mindspeed_perf.analysis.summary import summarize
    from mindspeed_perf.analysis.verdict import judge
    from mindspeed_perf.report import terminal
    from mindspeed_perf.report.json_output import report_json

    run = open_run(options.paths, options.steps, options.launch)
    rows = run.rows(options.steps)
    summary, diagnosis = summarize(run, rows, options.peak_tflops), diagnose(run, rows)
    summary = with_predicted_gains(summary, run)
    with reading.ignoring_a_closed_pipe() if options.check else contextlib.nullcontext():
        try:
            if options.json:
                print(json.dumps(report_json(summary, diagnosis), indent=2))
            else:
                terminal.show(summary, diagnosis)
        finally:  # Stdout may have been closed, as by `| head`.
            if options.html:
                from mindspeed_perf.report import page

                page.write(options.html, run, rows, summary, diagnosis)
    return _STATUS_OF_VERDICT[judge(summary, diagnosis).state.value] if options.check else 0
