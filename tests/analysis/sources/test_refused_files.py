"""Files that are no trace, or too large to be read."""

import gzip
import json
import os
import pickle
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindspeed_perf.analysis.sources import trace_checks, trace_csv, trace_parquet, trace_reader
from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.schema.errors import UserError

HEADER = ",".join(trace_checks.TRACE_COLUMNS) + "\n"
ROW = "forward-compute" + ",0" * 10 + "\n"
LOG_LINE = " [2025-01-01 10:00:00] iteration        2/      10 | consumed samples:   16 | lm loss: 5.1 |\n"
DUMP = {"version": "2.4", "pg_config": {}, "entries": [{"profiling_name": "nccl:all_reduce"}]}
EVENT = {"ph": "X", "name": "aten::mm", "ts": 1, "dur": 2}


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def refusal(content):
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError) as caught:
        open_run(["file"])
    return str(caught.value)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Megatron log", LOG_LINE.encode()),
        ("Megatron log", b"[rank0]: hello\n------------------------ arguments ------------------------\n"),
        ("profiler trace", json.dumps({"schemaVersion": 1, "traceEvents": [EVENT]}, indent=2).encode()),
        ("profiler trace", json.dumps([EVENT] * 30_000).encode()),
        ("Nsight Systems", b"NVIDIA Tegra Profiler Report 2024"),
        ("nsys", b"SQLite format 3\x00"),
        ("Flight Recorder dump", json.dumps(DUMP).encode()),
        ("Flight Recorder dump", pickle.dumps({**DUMP, "more": MakesAFolder()}, protocol=2)),
        ("Python pickle", pickle.dumps(MakesAFolder())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_tools_file_is_named_with_what_to_do(name, content, pack):
    message = refusal(pack(content))
    assert name in message and "import mindspeed_perf.patch" in message
    assert not Path("unpickled").exists()


def test_a_trace_may_quote_the_log():
    Path("file").write_text(LOG_LINE + HEADER + ROW)
    assert trace_reader.read_trace("file").optypes == ["forward-compute"]


def test_one_huge_line_is_refused_in_little_memory():
    packed = gzip.compress(HEADER.encode()) + gzip.compress(b"0" * 2**20) * 768
    tracemalloc.start()
    try:
        assert "a line of more than 1 MiB" in refusal(packed)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def test_a_csv_past_a_limit_is_refused(monkeypatch):
    monkeypatch.setattr(trace_csv, "MOST_ROWS", 10)
    assert "save fewer steps" in refusal(HEADER + "\n" * 10)
    monkeypatch.setattr(trace_reader, "MOST_BYTES", 100)
    assert "save fewer steps" in refusal(gzip.compress((HEADER + ROW * 2).encode()))


@pytest.mark.parametrize(("limit", "optypes"), [("MOST_ROWS", ["gc"] * 5001), ("MOST_BYTES", ["x" * 5001])])
def test_parquet_past_a_limit_is_refused_unread(monkeypatch, limit, optypes):
    numbers = dict.fromkeys(trace_checks.NUMBER_COLUMNS, [0] * len(optypes))
    pq.write_table(pa.table({"optype": optypes, **numbers}), "large")
    assert trace_parquet.read_parquet(Path("large").read_bytes()).optypes == optypes[:1]
    monkeypatch.setattr(trace_parquet, limit, 5000)
    monkeypatch.delattr(pq.ParquetFile, "read")
    assert "save fewer steps" in refusal(Path("large").read_bytes())


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, trace_csv.__name__)
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)
    assert "pip install pyarrow charset-normalizer" in refusal(HEADER + ROW)
