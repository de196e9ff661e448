"""Trace files as people save them, and those that are wrong or damaged."""

import csv
import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest

from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.sources.trace_reader import read_trace
from mindspeed_perf.cli import main
from mindspeed_perf.schema.errors import UserError
from tests.support.trace_files import as_csv, as_parquet, assert_holds, saved


def edited(rows, **changes):
    """The third row, which is on line 4 of a CSV."""
    return [{**row, **changes} if index == 2 else row for index, row in enumerate(rows)]


def refusal(path):
    with pytest.raises(UserError) as caught:
        open_run([path])
    assert "\n" not in str(caught.value) and str(path) in str(caught.value)
    return str(caught.value)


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


@pytest.mark.slow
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
@pytest.mark.parametrize("tries", [12, pytest.param(120, marks=pytest.mark.slow)])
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
