"""Reading what a test has recorded."""

import contextlib
import io
import json

from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.cli import main
from mindspeed_perf.schema.files import STEPS_SUFFIX


def load_run(folders):
    return Run(folders).overview()


def report_text(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["report", *map(str, arguments)]) == 0
    return printed.getvalue()


def report_json(*arguments):
    return json.loads(report_text(*arguments, "--json"))


def lines(folder, kind="step", rank=0):
    files = sorted((folder / f"rank-{rank:05d}").glob("*" + STEPS_SUFFIX))
    records = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    return [record for record in records if record["type"] == kind]


def timeline(folder, step):
    run = load_run([folder])
    return load_timeline(run, run.steps.tolist().index(step))


def spans_of(step, kind, rank=0):
    return step.spans[(step.spans["kind"] == kind) & (step.column == rank)]
