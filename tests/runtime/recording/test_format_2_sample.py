"""A real run in CPU mode, which every later release must open. Its files are never edited."""

import shutil

from mindspeed_perf.schema.spans import SpanKind
from tests.support.launch import ROOT
from tests.support.runs import lines, report_json, spans_of, timeline

SAMPLE = ROOT / "tests/samples/format-2"


def test_the_sample_opens_whole(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    report = report_json(folder)
    assert (report["steps"], report["health"]["state"], len(report["stages"])) == (12, "finished", 2)
    assert len(spans_of(timeline(folder, 12), SpanKind.FORWARD)) == 8
    assert (report["details"]["steps"], report["details"]["ranks"]) == ([10], 4)
    assert report["time_fractions"]["communication_tp"] > 0 and report["job"]["checkpoints"] == 1
    assert [timer["name"] for timer in report["timers"]] == ["my_augmentation"] and not report["notes"]


def test_it_has_every_key_of_format_1():
    for kind in ("run", "step"):
        old, new = lines(ROOT / "tests/samples/format-1", kind)[-1], lines(SAMPLE, kind)[-1]
        assert old.keys() < new.keys()
        for key, value in old.items():
            if key in ("device", "layout", "versions", "arguments", "device_ms"):
                assert value.keys() <= new[key].keys()
