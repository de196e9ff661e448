"""`trace`: a window of steps as a Perfetto trace, or as Parquet in the public trace format."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from mindspeed_perf.cli import reading

if TYPE_CHECKING:
    from mindspeed_perf.analysis.sources.step_table import StepTable

_DEFAULT_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="DIR",
        help="a run directory, its parts from several nodes, or a trace file",
    )
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write")
    parser.add_argument(
        "--format",
        choices=("perfetto", "parquet"),
        help="Chrome JSON for Perfetto, gzipped if FILE ends in .gz, or the table that ByteDance's straggler "
        "analyser reads (default: parquet if FILE ends in .parquet, else perfetto)",
    )
    reading.add_window(parser, default=f"the last {_DEFAULT_STEPS} that have span detail; for Parquet, all")
    reading.add_launch(parser)


@reading.without_collections()
@reading.with_progress()
def execute(options: argparse.Namespace) -> int:
    from mindspeed_perf.analysis.gaps import MissingRanks
    from mindspeed_perf.analysis.sources.opening import open_steps
    from mindspeed_perf.report.notes import note_text
    from mindspeed_perf.report.wording import printable

    chosen = options.format or ("parquet" if options.output.lower().endswith(".parquet") else "perfetto")
    run = open_steps(
        options.paths, options.steps, options.launch, None if chosen == "parquet" else _latest(options)
    )
    write = _write_parquet if chosen == "parquet" else _write_perfetto
    sentences, contents = write(run, options)
    missing = [MissingRanks(run.missing_ranks)] if run.missing_ranks else []
    for sentence in (*map(note_text, run.notes + missing), *sentences):
        print(printable(f"Note: {sentence}"), file=sys.stderr)
    # Not on stdout, which may be where the trace went.
    print(printable(f"Wrote {options.output}: {contents}"), file=sys.stderr)
    return 0


def _latest(options: argparse.Namespace) -> int | None:
    # By identity, since `--steps :` gives an equal window and asks for every step.
    return _DEFAULT_STEPS if options.steps is reading.EVERY_STEP else None


def _write_perfetto(run: StepTable, options: argparse.Namespace) -> tuple[list[str], str]:
    from mindspeed_perf.report import perfetto
    from mindspeed_perf.report.plural import counted

    written = perfetto.write(options.output, run, options.steps, _latest(options))
    return written.notes, (
        f"steps {min(written.steps)} to {max(written.steps)}, "
        f"{counted(written.ranks, 'rank')}, {counted(written.slices, 'slice')}, "
        f"{counted(written.arrows, 'message')}. Open it in Perfetto (ui.perfetto.dev)."
    )


def _write_parquet(run: StepTable, options: argparse.Namespace) -> tuple[list[str], str]:
    from mindspeed_perf.report import trace_export
    from mindspeed_perf.report.plural import counted

    exported = trace_export.write(options.output, run, options.steps)
    return exported.notes, (
        f"steps {min(exported.steps)} to {max(exported.steps)}, "
        f"{counted(exported.ranks, 'rank')}, {counted(exported.rows, 'row')}."
    )
