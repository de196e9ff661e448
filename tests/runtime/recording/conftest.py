import pytest

from mindspeed_perf.runtime.recording import writer
from tests.support.in_process import Trainer


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(megatron, patch, monkeypatch, folder):
    monkeypatch.setattr(writer, "_BATCH_S", 0.01)

    def start(sim, settings=None, **arguments):
        patch(MINDSPEED_PERF_DIR=folder, **settings or {})
        return Trainer(sim, megatron, monkeypatch, **arguments)

    return start
