"""`export`: a run as a partitioned Parquet data set, for query engines."""

from __future__ import annotations

import argparse
import importlib.util
import sys

from mindspeed_perf.cli import reading
from mindspeed_perf.schema.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="RUN", help="a run directory, or its parts from several nodes"
    )
    parser.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="an earlier export in it is replaced"
    )
    parser.add_argument("--spans", action="store_true", help="also export the spans that are still on disk")
    reading.add_window(parser)
    reading.add_launch(parser)


@reading.with_progress()
def execute(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("pyarrow") is None:
        raise UserError("exporting a run needs the `report` extra: pip install pyarrow")
    from mindspeed_perf.analysis.gaps import MissingRanks
    from mindspeed_perf.analysis.sources.run import Run
    from mindspeed_perf.report import data_set
    from mindspeed_perf.report.notes import note_text
    from mindspeed_perf.report.plural import counted
    from mindspeed_perf.report.wording import printable

    run = Run(options.paths, options.launch)
    rows, damaged = run.checked(lambda: data_set.write(options.output, run, options.steps, options.spans))
    notes = run.notes(damaged)
    if missing := sorted(set(range(run.header.layout.world_size)) - {place.rank for place in run.ranks}):
        notes.append(MissingRanks(missing))
    for note in notes:
        print(printable(f"Note: {note_text(note)}"), file=sys.stderr)
    if options.spans and "spans" not in rows:
        print("Note: No spans of these steps are on disk.", file=sys.stderr)
    contents = ", ".join(f"{counted(count, 'row')} of {name}" for name, count in rows.items())
    print(printable(f"Wrote {options.output}: {contents}."), file=sys.stderr)
    return 0
