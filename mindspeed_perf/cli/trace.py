"""`trace`: a window of steps as a Perfetto trace."""

from __future__ import annotations

import argparse
import sys

from mindspeed_perf.cli import reading

_DEFAULT_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="DIR", help="a run directory, or its parts from several nodes"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="Chrome JSON, gzipped if FILE ends in .gz"
    )
    reading.add_window(parser, default=f"the last {_DEFAULT_STEPS} that have span detail")


def execute(options: argparse.Namespace) -> int:
    reading.require_report_extra()
    from mindspeed_perf.analysis.liveness import ranks_text
    from mindspeed_perf.analysis.sources import open_run
    from mindspeed_perf.report import perfetto
    from mindspeed_perf.report.wording import counted, printable

    run = open_run(options.paths)
    # By identity, since `--steps :` gives an equal window and asks for every step.
    latest = _DEFAULT_STEPS if options.steps is reading.EVERY_STEP else None
    written = perfetto.write(options.output, run, options.steps, latest)
    missing = [f"No records from {ranks_text(run.missing_ranks)}."] if run.missing_ranks else []
    for note in (*run.notes, *missing, *written.notes):
        print(printable(f"Note: {note}"), file=sys.stderr)
    done = (
        f"Wrote {options.output}: steps {min(written.steps)} to {max(written.steps)}, "
        f"{counted(len(written.ranks), 'rank')}, {counted(written.slices, 'slice')}, "
        f"{counted(written.arrows, 'message')}. Open it in Perfetto (ui.perfetto.dev)."
    )
    # Not on stdout, which may be where the trace went.
    print(printable(done), file=sys.stderr)
    return 0
