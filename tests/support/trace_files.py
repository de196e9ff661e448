"""Tables in the public trace format, to be saved in many ways and read back."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq

from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.sources.trace_reader import read_trace
from mindspeed_perf.cli import main
from tests.support.synthetic_job import Job, write_run

SMALL = Job(stages=2, dp=2, microbatches=2, steps=2, first_step=1234, forward_ms=900.0)
COUNTS = ("step", "rank", "seq_id", "dp_rank", "stage", "mb_id", "mc", "gmc")


def exported(folder, job):
    write_run(folder / "run", job)
    assert main(["trace", str(folder / "run"), "-o", str(folder / "run.parquet")]) == 0
    return open_run([folder / "run"]), open_run([folder / "run.parquet"])


def rows_of(path):
    return pq.ParquetFile(path).read().to_pylist()


def as_csv(rows, cell=str, title=str, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([map(title, rows[0]), *(map(cell, row.values()) for row in rows)])
    return text.getvalue()


def saved(folder, content):
    (folder / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / "trace"


def as_parquet(rows, **options):
    content = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), content, **options)
    return content.getvalue()


def assert_holds(path, rows):
    table = read_trace(path)
    assert [table.optypes[code] for code in table.optype] == [row["optype"] for row in rows]
    for name in COUNTS:
        assert getattr(table, name).tolist() == [row[name] for row in rows]
    assert table.start_ms.tolist() == [row["start_ts"] * 1e3 for row in rows]
    assert table.duration_ms.tolist() == [row["duration"] * 1e3 for row in rows]
