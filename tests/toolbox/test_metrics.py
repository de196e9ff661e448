import csv
import os
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from mindspeed_perf import MetricsCollector, get_dummy_label, print_final_results

SIX = ["step", "read_latency_ms", "prep_latency_ms", "exec_latency_ms", "total_step_latency_ms", "loss"]


def exported(collector):
    collector.export_to_csv()
    with open(collector.output_filename, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_extra_keys_become_columns_and_missing_ones_stay_empty(tmp_path):
    collector = MetricsCollector("gpt", 12, tmp_path / "new" / "folder")
    assert collector.output_filename == str(tmp_path / "new" / "folder" / "M_gpt_P_12_metrics.csv")
    record = {"step": 1, "loss": -0.5}
    collector.add_step_record(record)
    record.update(step=2, note='模型, "a"\nb')
    collector.add_step_record(record)
    collector.records.append({"direct": 3})
    assert collector.fieldnames == [*SIX, "note"]
    assert exported(collector) == [
        [*SIX, "note", "direct"],
        ["1", "", "", "", "", "-0.5", "", ""],
        ["2", "", "", "", "", "-0.5", '模型, "a"\nb', ""],
        ["", "", "", "", "", "", "", "3"],
    ]


def test_tensors_become_numbers_and_keep_no_graph():
    collector, weights = MetricsCollector("m", 1), torch.ones(2, requires_grad=True)
    loss = (weights * 2).sum()
    collector.add_step_record({"loss": loss, "step": torch.tensor([[4]]), "parts": [loss, weights]})
    alive = weakref.ref(loss)
    del loss
    assert alive() is None and collector.records == [{"loss": 4.0, "step": 4, "parts": [4.0, [1.0, 1.0]]}]


@pytest.mark.parametrize("name", ["Qwen/Qwen2-7B", "../x", "/abs", "a\\b\0", "长" * 300])
def test_any_model_name_is_one_file_in_the_folder(tmp_path, name):
    collector = MetricsCollector(name, "../1", tmp_path / "out")
    collector.add_step_record({"step": 1})
    collector.export_to_csv()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [Path(collector.output_filename)]
    assert Path(collector.output_filename).parent == tmp_path / "out"


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_formulas_stay_text(text):
    collector = MetricsCollector("m", 1)
    collector.add_step_record({text: text, "loss": "-1.5e3"})
    header, row = exported(collector)
    assert header[-1] == row[-1] == "'" + text and row[5] == "-1.5e3"


def test_a_failed_export_raises_and_leaves_the_records_and_the_old_file(tmp_path):
    collector = MetricsCollector("m", 1)
    collector.add_step_record({"step": 1})
    collector.export_to_csv()
    before = Path(collector.output_filename).read_bytes()
    collector.add_step_record({"step": 2})
    with mock.patch("os.fsync", side_effect=OSError("No space left")), pytest.raises(
        OSError, match="No space"
    ):
        collector.export_to_csv()
    assert Path(collector.output_filename).read_bytes() == before and len(os.listdir(tmp_path)) == 1
    assert len(exported(collector)) == 3


def test_no_records_warns_and_writes_nothing(tmp_path, caplog):
    MetricsCollector("m", 1, "out").export_to_csv()
    assert "no records" in caplog.text and not os.listdir(tmp_path)


@pytest.mark.parametrize("end, throughput", [(12.0, "50.00 samples/s"), (10.0, "n/a")])
def test_final_results(capsys, end, throughput):
    print_final_results(10.0, end, 100, 3, "gpt", "train")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("gpt", "train", f"{end - 10:.2f} s", "100", throughput))


def test_dummy_labels_cover_the_classes_and_leave_torchs_generator_alone():
    state = torch.get_rng_state()
    labels = [get_dummy_label(3) for _ in range(200)]
    assert {(label.shape, label.dtype) for label in labels} == {((1,), torch.int64)}
    assert {int(label) for label in labels} == {0, 1, 2} and torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="num_classes"):
        get_dummy_label(0)
