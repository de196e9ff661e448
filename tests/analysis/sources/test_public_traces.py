"""What a table in the public trace format is read as."""

import io
import json
from collections import Counter

import numpy as np
import pytest

from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.summary import summarize
from mindspeed_perf.cli import main
from mindspeed_perf.report.notes import note_text
from tests.support.launch import ROOT
from tests.support.runs import report_json, report_text
from tests.support.trace_files import as_csv, rows_of, saved


def public(name):
    path = ROOT.parent / "shared" / "traces" / f"trace-{name}.parquet"
    if not path.is_file():
        pytest.skip(f"the public traces are not part of the repository; {path} is absent")
    return path


@pytest.mark.parametrize(
    ("name", "operations", "steps", "layout", "heaviest"),
    [("ST", 6784, 32, (1, 4, 2, 4), 3), ("AR", 117216, 44, (4, 4, 4, 32), 0)],
)
def test_a_public_trace_gives_its_published_layout(name, operations, steps, layout, heaviest):
    run = open_run([public(name)])
    summary = summarize(run, run.rows())
    assert len(run.trace.optype) == operations
    found = summary.layout
    assert (found.tp_size, found.stages, found.dp_size, summary.microbatches) == layout
    assert (summary.analysed_steps.count, found.schedule, summary.missing_ranks) == (steps, "1f1b", [])
    assert max(summary.stages, key=lambda stage: stage.phase_ms["compute"]).stage == heaviest
    assert all(stage.phase_ms["data"] is None and stage.peak_memory_bytes is None for stage in summary.stages)


@pytest.mark.slow
def test_every_command_takes_a_trace_file(small, rows, tmp_path, capsys):
    path = str(saved(tmp_path, as_csv(rows_of(small))))
    # A device's size is in the Parquet file's metadata, which a CSV lacks.
    stages = [{**stage, "total_memory_bytes": None} for stage in report_json(small)["stages"]]
    assert report_json(path)["stages"] == stages
    assert "PP 2, DP 2" in report_text(path, "--html", tmp_path / "page.html")
    assert "forward-compute" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert main(["trace", path, "-o", str(tmp_path / "out.json")]) == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event["ph"] == "X"} == {row["optype"] for row in rows}
    assert main(["trace", path, "-o", str(tmp_path / "one.parquet"), "--steps", "1235"]) == 0
    assert Counter(row["step"] for row in rows_of(tmp_path / "one.parquet")) == {1235: len(rows) // 2}
    assert main(["compare", str(small.parent / "run"), path, "--json"]) == 0
    assert abs(json.loads(capsys.readouterr().out)["step_ms"]["change_fraction"]) < 0.01
    assert main(["report", path, str(small)]) == 2
    assert "read alone" in capsys.readouterr().err


def test_no_moment_counts_twice(tmp_path):
    lines = ["optype,start_ts,duration", "forward-compute,10,1", "forward-send,11,2", "backward-recv,11,2"]
    lines += ["backward-compute,13,3", "grads-reduce-scatter,15,2", "checksum,17,1"]
    header, *cells = lines
    text = "\n".join(
        [f"{header},rank,dp_rank,stage,step,seq_id,mb_id,mc,gmc", *(f"{c},0,0,0,7,0,,," for c in cells)]
    )
    run = open_run([saved(tmp_path, text)])
    expected_s = {"forward": 1, "backward": 3, "p2p": 2, "grad_sync": 1, "step": 8, "pipeline": 6}
    assert {name: run.table[f"{name}_ms"][0, 0] / 1e3 for name in expected_s} == expected_s
    assert np.isnan([run.table[name] for name in ("optimizer_ms", "host_gc_ms", "data_ms")]).all()
    assert "checksum" in run.trace.optypes and "'checksum'" in note_text(run.notes[0])


def test_a_name_that_the_terminal_cannot_show_is_escaped(rows, tmp_path, monkeypatch):
    path = saved(tmp_path, as_csv([*rows, {**rows[0], "optype": "校验"}]))
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["report", str(path)]) == 0 and rb"\u6821\u9a8c" in terminal.buffer.getvalue()


def test_ranks_of_one_group_are_told_apart_and_only_whole_groups_are_missing(rows, tmp_path):
    pairs = [{**row, "rank": 2 * row["rank"] + tp} for row in rows for tp in (0, 1) if row["rank"] != 1]
    run = open_run([saved(tmp_path, as_csv(pairs))])
    assert [(place.rank, place.tp_rank) for place in run.ranks] == [(r, r % 2) for r in (0, 1, 4, 5, 6, 7)]
    assert (run.ranks[1].next_rank, run.ranks[0].tp_size, run.missing_ranks) == (5, 2, [2])
