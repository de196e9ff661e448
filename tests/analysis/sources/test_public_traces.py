"""The public trace format: reading it as Parquet and CSV, and exporting our own runs in it."""

import csv
import dataclasses
import gzip
import io
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.sources.trace_checks import TRACE_COLUMNS
from mindspeed_perf.analysis.sources.trace_reader import read_trace
from mindspeed_perf.analysis.sources.trace_rows import StepRows
from mindspeed_perf.analysis.summary import summarize
from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.cli import main
from mindspeed_perf.report import trace_export
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.spans import SpanKind
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import GcPause, Job, write_run

ROOT = Path(__file__).resolve().parents[3]
SMALL = Job(stages=2, dp=2, microbatches=2, steps=2, first_step=1234, forward_ms=900.0)
COUNTS = ("step", "rank", "seq_id", "dp_rank", "stage", "mb_id", "mc", "gmc")


def public(name):
    path = ROOT.parent / "shared" / "traces" / f"trace-{name}.parquet"
    if not path.is_file():
        pytest.skip(f"the public traces are not part of the repository; {path} is absent")
    return path


def exported(folder, job):
    write_run(folder / "run", job)
    assert main(["trace", str(folder / "run"), "-o", str(folder / "run.parquet")]) == 0
    return open_run([folder / "run"]), open_run([folder / "run.parquet"])


def rows_of(path):
    return pq.ParquetFile(path).read().to_pylist()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    exported(folder, SMALL)
    return folder / "run.parquet"


@pytest.fixture
def rows(small):
    """With the format's own columns alone, as a trace from elsewhere has them."""
    return [{name: row[name] for name in row if name in TRACE_COLUMNS} for row in rows_of(small)]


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


def edited(rows, **changes):
    """The third row, which is on line 4 of a CSV."""
    return [{**row, **changes} if index == 2 else row for index, row in enumerate(rows)]


def assert_holds(path, rows):
    table = read_trace(path)
    assert [table.optypes[code] for code in table.optype] == [row["optype"] for row in rows]
    for name in COUNTS:
        assert getattr(table, name).tolist() == [row[name] for row in rows]
    assert table.start_ms.tolist() == [row["start_ts"] * 1e3 for row in rows]
    assert table.duration_ms.tolist() == [row["duration"] * 1e3 for row in rows]


def refusal(path):
    with pytest.raises(UserError) as caught:
        open_run([path])
    assert "\n" not in str(caught.value) and str(path) in str(caught.value)
    return str(caught.value)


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


@pytest.mark.parametrize(
    "job",
    [
        Job(stages=4, dp=2, tp=2, steps=2, ranks_per_host=4, clock_skew_s=3.0),
        Job(stages=3, dp=2, steps=2, tied_embeddings=False),
        Job(stages=4, dp=2, chunks=2, steps=2, overlap_p2p=True),
        Job(stages=2, chunks=3, steps=2),
        Job(stages=1, dp=3, steps=2),
    ],
    ids=["skewed clocks", "untied", "overlapped", "interleaved", "no pipeline"],
)
def test_an_export_reads_back_as_the_run(tmp_path, job):
    run, back = exported(tmp_path, job)
    leaders = [column for column, place in enumerate(run.ranks) if place.tp_rank == 0]
    for name in ("rank", "world_size", "stage", "stages", "dp_rank", "dp_size", "tp_size"):
        assert [getattr(place, name) for place in back.ranks] == [
            getattr(run.ranks[c], name) for c in leaders
        ]
    assert (back.schedule, back.chunks, back.missing_ranks) == (run.schedule, run.chunks, [])
    for name in ("forward_ms", "backward_ms", "pipeline_ms", "microbatches"):
        assert back.table[name] == pytest.approx(run.table[name][:, leaders], rel=0.02)
    assert back.table["step_ms"][:, 0] == pytest.approx(run.table["train_ms"].max(axis=1), rel=0.02)
    phases = ("forward", "backward", "optimizer", "p2p", "grad_sync", "shared_grad_sync")
    assert (sum(back.table[f"{name}_ms"] for name in phases) <= back.table["step_ms"]).all()

    rows = rows_of(tmp_path / "run.parquet")
    by_step = [[row for row in rows if row["step"] == step] for step in run.steps]
    assert len({frozenset((r["rank"], r["optype"], r["seq_id"]) for r in own) for own in by_step}) == 1
    assert [min(row["start_ts"] for row in own) for own in by_step] == [0, 0]
    counts = Counter(row["optype"] for row in by_step[0])
    assert counts["gc"] == counts["optimizer"] == counts["optimizer-clip-main-grad"] == len(leaders)
    assert counts["grads-reduce-scatter"] == len(leaders) * (job.dp > 1)
    assert {row["gmc"] for row in rows if row["mb_id"] >= 0} == set(range(job.stages * job.chunks))

    step = load_timeline(back, 0)
    assert len(step.messages.forward) == 2 * job.dp * job.microbatches * (job.stages * job.chunks - 1)
    assert (step.end_ms[step.messages.recv_done] >= step.start_ms[step.messages.send_posted]).all()


def test_an_overlapped_transfer_lasts_until_its_wait_ends(tmp_path):
    run, back = exported(tmp_path, Job(stages=2, chunks=2, steps=1, overlap_p2p=True))
    lengths_ms = []
    for step in (load_timeline(run, 0), load_timeline(back, 0)):
        messages = step.messages
        assert (messages.recv_done >= 0).all()
        lengths_ms.append(np.sort(step.end_ms[messages.recv_done] - step.start_ms[messages.recv_posted]))
    assert lengths_ms[1] == pytest.approx(lengths_ms[0], abs=1e-3)


def test_a_collection_moves_out_of_the_compute_that_it_held_up(tmp_path):
    job = Job(steps=4, noise=0.0, fault=GcPause(pause_ms=150.0, every_steps=2.0))
    run, back = exported(tmp_path, job)
    assert run.table["host_gc_ms"].max() > 100
    assert back.table["host_gc_ms"] == pytest.approx(run.table["host_gc_ms"], abs=0.01)
    compute_ms = Counter()
    for row in rows_of(tmp_path / "run.parquet"):
        compute_ms[row["rank"], row["step"]] += row["duration"] * 1e3 * row["optype"].endswith("compute")
    assert np.ptp(np.reshape([ms for _, ms in sorted(compute_ms.items())], (2, -1)), axis=1).max() < 1


def test_the_gather_at_a_steps_end_opens_it_in_the_export(small):
    run = open_run([small.parent / "run"])
    step = load_timeline(run, 0)
    # Simulated jobs gather nothing, so another collective at the step's end stands in.
    gathers = step.spans["kind"] == SpanKind.GRAD_SYNC
    step.spans["kind"][gathers], run.table["param_gather_ms"][:] = SpanKind.PARAM_GATHER, 1.0
    table = StepRows(run).table(step)
    moved = table.optype == table.optypes.index("params-all-gather")
    assert table.duration_ms[moved] == pytest.approx((step.end_ms - step.start_ms)[gathers])
    for rank, end_ms in zip(table.rank[moved], (table.start_ms + table.duration_ms)[moved]):
        assert end_ms <= table.start_ms[~moved & (table.rank == rank)].min() + 1e-6


def test_a_real_run_is_exported(tmp_path):
    run = open_run([ROOT / "tests" / "samples" / "format-1"])
    trace_export.write(tmp_path / "real.parquet", run)
    back = open_run([tmp_path / "real.parquet"])
    assert back.table["microbatches"].tolist() == run.table["microbatches"].tolist()
    assert back.table["pipeline_ms"] == pytest.approx(run.table["pipeline_ms"], rel=0.05)


def test_steps_unlike_the_rest_are_left_out_and_counted(tmp_path):
    write_run(tmp_path, Job(steps=2, microbatches=2))
    later = {"first_step": 3, "launch": "later", "start_s": 1_750_001_000.0}
    write_run(tmp_path, Job(steps=4, microbatches=4, steps_with_spans=3, **later))
    result = trace_export.write(tmp_path / "out.parquet", open_run([tmp_path]))
    assert result.steps == open_run([tmp_path / "out.parquet"]).steps.tolist() == [4, 5, 6]
    assert "lack span detail: 1." in result.notes[0] and "ramp-up: 2." in result.notes[1]


def test_a_long_export_is_written_in_row_groups(small, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_export, "_ROWS_IN_A_GROUP", len(rows) // 2)
    assert main(["trace", str(small.parent / "run"), "-o", str(tmp_path / "out"), "--format", "parquet"]) == 0
    assert pq.ParquetFile(tmp_path / "out").num_row_groups == 2
    assert_holds(tmp_path / "out", rows)


def test_an_unknown_schedule_is_not_exported(small, tmp_path):
    run = open_run([small.parent / "run"])
    run.header = dataclasses.replace(run.header, layout=dataclasses.replace(run.layout, schedule="dualpipev"))
    with pytest.raises(UserError, match=r"chunk and microbatch.*'dualpipev'"):
        trace_export.write(tmp_path / "out.parquet", run)
    assert not list(tmp_path.iterdir())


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


def decimal_comma(value):
    return str(value).replace(".", ",")


FORMS = {
    "plain": as_csv,
    "BOM and CRLF": lambda rows: as_csv(rows, lineterminator="\r\n").encode("utf-8-sig"),
    "CR": lambda rows: as_csv(rows, lineterminator="\r"),
    "UTF-16 and tabs": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "UTF-16 without a BOM": lambda rows: as_csv(rows).encode("utf-16-be"),
    "semicolons and decimal commas": lambda rows: "sep=;\n" + as_csv(rows, decimal_comma, delimiter=";"),
    "quoted decimal commas": lambda rows: as_csv(rows, decimal_comma),
    "all quoted": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "pandas index": lambda rows: as_csv([{"": index, **row} for index, row in enumerate(rows)]),
    "titles": lambda rows: as_csv(rows, title=lambda name: f" {name.replace('_', ' ').title()} "),
    "reordered": lambda rows: as_csv([{"note": "a,\nb", **dict(sorted(row.items()))} for row in rows]),
    "title rows": lambda rows: ("Läufe, rank 0\n\n" + as_csv(rows)).encode("cp1252"),
    "blank lines": lambda rows: as_csv(rows, lineterminator="\n\n") + ",,,\n# end",
    "joined files": lambda rows: as_csv(rows[:9]) + as_csv(rows[9:]),
    "floats": lambda rows: as_csv(rows, lambda value: float(value) if isinstance(value, int) else value),
    "a first cell like a remark": lambda rows: as_csv([{"note": "#N/A", **row} for row in rows]),
    "full-width digits": lambda rows: as_csv(rows).replace("1", "\uff11"),
    "a last column left out": lambda rows: as_csv(rows).replace("\n", ",remark\n", 1),
    "bars": lambda rows: as_csv(rows, delimiter="|"),
    "a comma in a title": lambda rows: as_csv([{"note, free": "a", **row} for row in rows], delimiter=";"),
    "bars and spaces": lambda rows: as_csv(rows).replace(",", " | "),
    "quoted and padded": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "aligned with spaces": lambda rows: as_csv(rows).replace(",", "   "),
    "empty": lambda rows: as_csv(rows, lambda value: "" if value == -1 else value),
    "NaN": lambda rows: as_csv(rows, lambda value: "NaN" if value == -1 else value),
    "optypes": lambda rows: as_csv(
        [{**row, "optype": row["optype"].replace("-", "_").upper()} for row in rows]
    ),
    "gzip": lambda rows: gzip.compress(as_csv(rows).encode()),
    "Parquet with plain text": lambda rows: as_parquet(rows, use_dictionary=False, row_group_size=7),
    "Parquet with nulls": lambda rows: as_parquet(
        [{k: None if v == -1 else v for k, v in r.items()} for r in rows]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_saving_gives_the_same_table(rows, tmp_path, form):
    assert_holds(saved(tmp_path, FORMS[form](rows)), rows)


@pytest.mark.parametrize(
    ("encoding", "remark"),
    [
        *((name, "训练记录") for name in ("utf-8", "utf-16-le", "utf-32", "gbk")),
        *((name, "Läufe") for name in ("cp1252", "cp437", "mac_roman")),
        ("big5", "訓練記錄"),
        ("shift_jis", "トレース"),
        ("euc-kr", "훈련 기록"),
        ("cp1251", "Журнал"),
    ],
)
def test_remarks_may_be_in_any_encoding(rows, tmp_path, encoding, remark):
    text = f"{remark}\n" + as_csv([{**row, "remark": remark} for row in rows])
    assert_holds(saved(tmp_path, text.encode(encoding)), rows)


@pytest.mark.parametrize("write", [as_csv, as_parquet])
def test_other_columns_of_numbers_are_kept_by_title(rows, tmp_path, write):
    more = [{**row, "tokens": index or None, "remark": "text"} for index, row in enumerate(rows)]
    extra = read_trace(saved(tmp_path, write(more))).extra
    assert "remark" not in extra
    assert np.isnan(extra["tokens"][0]) and extra["tokens"][1:].tolist() == list(range(1, len(rows)))


@pytest.mark.parametrize(("write", "place"), [(as_csv, "line 4"), (as_parquet, "row 3")])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"duration": -0.5}, "duration is -0.5; give seconds"),
        ({"duration": None}, "duration is empty"),
        ({"rank": None}, "rank is empty"),
        ({"step": 2.5}, "step is 2.5; give a whole number"),
        ({"optype": None}, "optype is empty"),
        ({"stage": 1}, "stage is 1; rank 0 has 0 in"),
    ],
)
def test_a_wrong_value_is_named_with_its_place(rows, tmp_path, write, place, change, message):
    assert f"{place}: {message}" in refusal(saved(tmp_path, write(edited(rows, **change))))


FAULTS = {
    "line 4: duration is '3 ms'; give seconds": lambda rows: as_csv(edited(rows, duration="3 ms")),
    "line 4: duration is '0,5'; give seconds, such as 0.25": lambda rows: as_csv(
        edited(rows, duration="0,5")
    ),
    "line 4: duration is '1,234'; give seconds": lambda rows: as_csv(edited(rows, duration="1,234")),
    "line 4: step is '1.000'; give a whole": lambda rows: as_csv(edited(rows, step="1.000")),
    "line 4: step is '1,234'; give a whole": lambda rows: as_csv(edited(rows, step="1,234")),
    "line 4: duration is '1.234'; give seconds, such as 0,25": lambda rows: as_csv(
        edited(rows, duration="@"), decimal_comma
    ).replace("@", "1.234"),
    "line 7 repeats line 3": lambda rows: as_csv([*rows[:5], rows[1]]),
    "row 6 repeats row 2": lambda rows: as_parquet([*rows[:5], rows[1]]),
    "line 5, which starts with '0', ends at cell 2": lambda rows: as_csv(rows[:3]) + "0,1",
    "line 2, which starts with '0', ends at cell": lambda rows: as_csv(rows, decimal_comma).replace('"', ""),
    "columns 3 and 12 are both rank": lambda rows: as_csv([{**row, "Rank": 0} for row in rows]),
    "no column duration; add it, or rename one of 'duration (ms)'": lambda rows: as_csv(rows).replace(
        "duration", "duration (ms)"
    ),
    "column step holds 'string' values": lambda rows: as_parquet([{**rows[0], "step": "a"}]),
    "column optype holds 'int64' values": lambda rows: as_parquet([{**rows[0], "optype": 3}]),
    "Parquet data is cut short": lambda rows: as_parquet(rows)[:-40],
    "gzip data is cut short": lambda rows: gzip.compress(as_csv(rows).encode())[:-40],
    "has no rows": lambda rows: as_parquet(pa.Table.from_pylist(rows).slice(0, 0)),
    "table has no rows": lambda rows: as_csv(rows).splitlines()[0],
    "neither Parquet nor CSV": lambda rows: json.dumps(rows),
    "file is empty": lambda rows: "",
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_ambiguous_or_damaged_file_is_refused_in_one_line(rows, tmp_path, message):
    assert message in refusal(saved(tmp_path, FAULTS[message](rows)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tries", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("write", [as_csv, as_parquet])
def test_damaged_bytes_give_a_report_or_one_line(rows, tmp_path, capsys, write, tries):
    whole = as_csv(rows).encode() if write is as_csv else as_parquet(rows, compression="none")
    chance, statuses = random.Random(tries), set()
    for _ in range(tries):
        content = bytearray(whole)
        for _ in range(chance.choice((1, 1, 3))):
            byte = chance.choice((chance.randrange(256), *b'0123456789,"\n'))
            content[chance.randrange(len(content))] = byte
        status = main(["report", str(saved(tmp_path, bytes(content))), "--json"])
        printed = capsys.readouterr()
        assert json.loads(printed.out)["steps"] if status == 0 else printed.err.count("\n") == 1
        statuses.add(status)
    assert statuses == {0, 2}
