"""`export`, read back with DuckDB."""

import json
import math
import os
import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

from mindspeed_perf.analysis.sources.rank_log import DETAIL_DTYPE
from mindspeed_perf.cli import main
from mindspeed_perf.report.data_set import folder, tables
from mindspeed_perf.schema.details import DetailKind
from tests.support.run_edits import edit_lines, stored_spans
from tests.support.runs import lines
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, SlowRank, write_run

ROOT = Path(__file__).parents[2]
JOB = Job(stages=2, dp=4, microbatches=4, steps=12, fault=SlowRank(rank=5, factor=1.5))
RUN = Path("run")


@pytest.fixture(autouse=True)
def run(tmp_path):
    write_run(RUN, JOB)


def export(*words):
    return main(["export", "run", "-o", "DIR", *words])


def query(columns, table="steps", rest=""):
    source = f"read_parquet('DIR/{table}/*/*.parquet', hive_partitioning = true)"
    return duckdb.sql(f"SELECT {columns} FROM {source} {rest}").fetchall()


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("DIR").rglob("*")}


def test_the_documented_query_finds_the_slow_rank():
    (sql,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/long-runs.md").read_text(), re.DOTALL)
    assert export() == 0
    slowest, second, *_ = duckdb.sql(sql).fetchall()
    assert slowest[:3] == (5, "node-000", 1)
    assert (slowest[-1], second[-1]) == pytest.approx((1.5, 1), abs=0.05)


def test_every_step_and_span_arrives():
    later = JOB.but(launch="a/b 'c'", first_step=9, start_s=JOB.start_s + 99)
    write_run(RUN, later.but(launch="later"))
    edit_lines(RUN, "run", lambda line: line.update(launch=line["launch"].replace("later", later.launch)))
    edit_lines(RUN, "step", lambda line: line.update(loss="nan") if line["step"] == 2 else None, rank=7)
    assert export("--spans") == 0
    by_launch = query("launch, count(*), sum(redone::int)", rest="GROUP BY 1 ORDER BY 1")
    assert by_launch == [(JOB.launch, 96, 32), ("a_b 'c'", 96, 0)]
    recorded = [(line["step"], line["step_ms"], line["tokens"], None) for line in lines(RUN)]
    assert query("step, step_ms, tokens, loss", rest="WHERE rank = 0 ORDER BY start_s") == recorded
    assert math.isnan(query("loss", rest="WHERE rank = 7 AND step = 2")[0][0])
    stored = stored_spans(RUN)
    totals = query("count(*), sum(host_ms), count(device_ms)", "spans")[0]
    assert totals == pytest.approx(
        (len(stored), stored["host_ms"].sum(), np.isfinite(stored["device_ms"]).sum())
    )
    assert query("DISTINCT name", "spans", "WHERE kind = 'forward'") == [("forward-compute",)]


def test_timers_and_detail_spans_arrive():
    details = np.full(2, -1).astype(DETAIL_DTYPE)
    details["kind"], details["bytes"][1] = (DetailKind.LAYER_FORWARD, DetailKind.COLLECTIVE), 2**33
    details["group"][1] = details["parent"][1] = 0
    details.tofile(RUN / "rank-00002" / f"{JOB.launch}.000001.details")
    added = {"details": [1, 0, 2], "timers": {"it's": {"count": 1, "host_ms": 5, "device_ms": None}}}
    edit_lines(RUN, "step", lambda line: line.update(added) if line["step"] == 3 else None, rank=2)
    with next(RUN.glob("rank-00002/*.jsonl")).open("a") as file:
        group = {"name": "tp", "first_rank": 2, "size": 4}
        print(json.dumps({"type": "groups", "first": 0, "groups": [group]}), file=file)
    assert export("--spans") == 0
    assert query("rank, step, name, count, host_ms, device_ms", "timers") == [(2, 3, "it's", 1, 5, None)]
    assert query("step, position, kind, parent, bytes, group_name, group_size", "details") == [
        (3, 0, "layer_forward", None, None, None, None),
        (3, 1, "collective", 0, 2**33, "tp", 4),
    ]


@pytest.mark.slow
def test_a_long_run_is_written_in_bounded_pieces(monkeypatch):
    shutil.rmtree(RUN)
    write_long_run(RUN, JOB.but(dp=1, fault=None), 5000)
    monkeypatch.setattr(folder, "_GROUP_BYTES", 2**16)
    monkeypatch.setattr(folder, "_GROUPS_IN_A_FILE", 2)
    assert export() == 0
    assert query("count(*), count(DISTINCT step)") == [(10_000, 5000)]
    parts = [pq.read_metadata(path) for path in Path("DIR").rglob("*.parquet")]
    assert len(parts) == 3 and max(part.row_group(0).num_rows for part in parts) == 2048


def test_an_older_export_is_replaced_and_other_files_stay():
    assert export("--spans") == 0
    Path("DIR/notes.txt").write_text("mine")
    Path("DIR/steps/.DS_Store").touch()
    assert export("--steps", "3:4") == 0
    assert sorted(os.listdir("DIR")) == ["notes.txt", "steps"]
    assert query("count(*), min(step), max(step)") == [(16, 3, 4)]


@pytest.mark.parametrize("name", ["steps/mine.txt", f"spans/launch={JOB.launch}/part-00000.parquet"])
def test_a_file_that_is_not_ours_stops_the_export(capsys, name):
    assert export("--spans") == 0
    duckdb.sql(f"COPY (SELECT 1) TO 'DIR/{name}'")
    before = contents()
    assert export() == 2
    assert f"{name} is not from an earlier export" in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(("owner", "name", "calls"), [(tables, "steps", 5), (os, "rename", 2)])
def test_a_failed_export_changes_nothing(monkeypatch, capsys, error, owner, name, calls):
    assert export("--spans", "--steps", "1") == 0
    before, original, count = contents(), getattr(owner, name), iter(range(100))

    def failing(*arguments):
        if next(count) == calls:
            raise error
        return original(*arguments)

    monkeypatch.setattr(folder, "_GROUP_BYTES", 1)
    monkeypatch.setattr(owner, name, failing)
    if isinstance(error, OSError):
        assert export() == 2 and "No space left" in capsys.readouterr().err
    else:
        with pytest.raises(KeyboardInterrupt):
            export()
    assert contents() == before


def test_what_cannot_be_exported_is_named(capsys):
    assert export("--steps", "50:") == 2 and not Path("DIR").exists()
    assert "no step lies in that window" in capsys.readouterr().err
    Path("DIR").write_text("mine")
    assert export() == 2 and "it is a file" in capsys.readouterr().err


def test_format_1_is_exported():
    assert main(["export", str(ROOT / "tests/samples/format-1"), "-o", "DIR", "--spans"]) == 0
    assert query("count(*), count(host_rss_bytes)") == [(14, 0)] and query("count(*)", "spans") == [(1029,)]
