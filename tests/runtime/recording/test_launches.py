"""Which folder and which launch a job's steps go to, and what its header says of the process."""

import json
import shutil
import sys
import time
import uuid
from pathlib import Path
from types import ModuleType

import psutil
import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime import session
from mindspeed_perf.runtime.recording import process
from mindspeed_perf.schema.model_shape import ModelShape
from tests.support import internals
from tests.support.in_process import Trainer, one_rank
from tests.support.launch import ROOT
from tests.support.runs import lines

SMALL = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 128, "num_attention_heads": 4}


class RankShouldRestart(BaseException):
    """As NVIDIA's wrapper raises in the training thread."""


@pytest.fixture
def launch(megatron, patch, sim, monkeypatch, capsys):
    def launch(**arguments):
        patch()
        Trainer(sim, megatron, monkeypatch, save="ckpt", **{**SMALL, **arguments}).run(2)
        sim.wait_until(sim.busy_until_ms)
        perf.undo()
        return Path(capsys.readouterr().out.split("run directory ")[1].strip())

    return launch


def test_models_that_share_a_save_folder_get_a_run_directory_each(launch):
    first, wider, deeper = launch(), launch(hidden_size=64), launch(num_layers=8)
    assert len({first, wider, deeper}) == 3
    assert launch(hidden_size=64) == wider
    assert launch(seq_length=8192, padded_vocab_size=512, num_layers=6, noop_layers={0, 5}) == first
    assert [len(lines(folder, "run")) for folder in (first, wider, deeper)] == [2, 2, 1]


def test_under_one_named_folder_the_headers_tell_the_models_apart(launch, folder, monkeypatch):
    monkeypatch.setenv("MINDSPEED_PERF_DIR", str(folder))
    assert launch() == launch(num_experts=8) == launch() == folder
    dense, sparse, again = map(ModelShape.from_header, lines(folder, "run"))
    assert dense.is_another_model_than(sparse) and not dense.is_another_model_than(again)


def test_a_job_from_the_released_version_keeps_its_folder(launch):
    folder = launch()
    shutil.rmtree(folder)
    shutil.copytree(ROOT / "tests/samples/format-1", folder)
    assert launch(num_layers=8) != folder
    assert launch(kv_channels=8, group_query_attention=False, num_query_groups=1, swiglu=False) == folder
    assert {header["format"] for header in lines(folder, "run")} == {1, 2}


def test_an_in_process_restart_begins_a_launch_under_the_new_rank(
    megatron, patch, sim, monkeypatch, tmp_path
):
    def interrupt():
        raise RankShouldRestart

    monkeypatch.setenv("RANK", "1")
    patch()
    trainer = Trainer(sim, megatron, monkeypatch, train_iters=9)
    trainer.run(3)
    trainer.in_forward = interrupt
    with pytest.raises(RankShouldRestart):
        trainer.run(1)
    session.current().signals.set_up_began.emit()
    with one_rank():
        trainer = Trainer(sim, megatron, monkeypatch, train_iters=9, curr_iteration=2)
        (folder,) = (tmp_path / "mindspeed_perf_runs").iterdir()
        assert internals.recorder() is not None  # Before any step, for a hang in the second set-up.
        trainer.run(3)
        perf.undo()
    assert [line["step"] for line in lines(folder, rank=1)] == [1, 2, 3, 4]
    assert [line["step"] for line in lines(folder, rank=0)] == [3, 4, 5]
    assert [line["step"] for line in lines(folder, "restart", rank=1)] == [4]
    (before,), (after,) = lines(folder, "run", rank=1), lines(folder, "run", rank=0)
    assert before["launch"] < after["launch"] and before["process_start_s"] == after["process_start_s"]
    states = [json.loads(path.read_text())["state"] for path in sorted(folder.rglob("*.json"))]
    assert states == ["finished", "running"]


def test_the_header_names_the_device_the_process_and_the_checkout(sim, start, folder, monkeypatch, tmp_path):
    number, api = uuid.uuid4(), sys.modules["torch"].npu if sim.is_npu else sys.modules["torch"].cuda
    properties = api.get_device_properties(0)
    properties.uuid = number
    monkeypatch.setattr(api, "get_device_properties", lambda index: properties)
    stack = ModuleType("mindspeed")
    stack.__path__ = [str(tmp_path / "MindSpeed/mindspeed")]
    (tmp_path / "MindSpeed/.git").mkdir(parents=True)
    (tmp_path / "MindSpeed/.git/HEAD").write_text("ab" * 20 + "\n")
    monkeypatch.setitem(sys.modules, "mindspeed", stack)
    process.start_time_s.cache_clear()  # An earlier test may have asked under another clock.
    age_s = time.clock_gettime(time.CLOCK_REALTIME) - psutil.Process().create_time()
    start(sim).run(1)
    perf.undo()
    (header,) = lines(folder, "run")
    assert header["device"]["uuid"] == ("" if sim.is_npu else "GPU-") + str(number)
    assert header["start_s"] - header["process_start_s"] == pytest.approx(age_s, abs=10)
    assert header["commits"] == {"mindspeed": "ab" * 20}
