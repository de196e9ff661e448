"""Loops that are not `pretrain()`'s usual one: CUDA graphs, loaders that are read early, and plain loops."""

import contextlib
import copy
import gc
import importlib
import pickle
import threading
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime.features.recording.data import LoaderTiming
from mindspeed_perf.runtime.guard import Guard
from tests.support.in_process import Trainer
from tests.support.launch import run_python
from tests.support.runs import lines, report_json, report_text

LOAD_MS, MICROBATCHES = 15, 4


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


class SlowSamples(torch.utils.data.Dataset):
    def __init__(self, sim):
        self.sim = sim

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.sim.host_work(LOAD_MS)
        return {"tokens": torch.zeros(8)}


def slow_batches(sim):
    while True:
        yield SlowSamples(sim)[0]


@pytest.fixture
def graph_step(megatron, sim, monkeypatch):
    """One step through Megatron's own wrapper. Only the graph itself is simulated."""
    module = importlib.import_module("megatron.core.full_cuda_graph")
    graph = SimpleNamespace(replay=lambda: sim.launch(120), register_generator_state=lambda state: None)

    @contextlib.contextmanager
    def capture(*args, **kwargs):
        with sim.capture():
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.distributed, "barrier", lambda: None)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(module, "get_all_rng_states", dict)
    monkeypatch.setattr(module.StaticBufferLoader, "static_buffers", {"training": [], "validation": []})
    for name, value in (("curr_iteration", 0), ("cuda_graph", None), ("result", None)):
        monkeypatch.setattr(module.FullCudaGraphWrapper, name, {"training": value, "validation": value})

    def schedule(*, data_iterator, **options):
        for _ in range(MICROBATCHES):
            next(data_iterator[0])
            sim.launch(0 if sim.capturing else 30)

    wrapper, model = (
        module.FullCudaGraphWrapper(schedule),
        SimpleNamespace(config=SimpleNamespace(timers=None)),
    )

    def step(batches, forward_only=False):
        options = {"num_microbatches": MICROBATCHES, "seq_length": 8, "forward_only": forward_only}
        wrapper(forward_step_func=print, data_iterator=batches, model=[model], **options)
        sim.wait_until(sim.busy_until_ms)

    return step


def test_each_replay_is_a_step_and_the_report_says_what_it_hides(sim, patch, graph_step, folder, capsys):
    patch(MINDSPEED_PERF_DIR=folder)
    batches = slow_batches(sim)
    for _ in range(12):
        graph_step(batches)
    graph_step(batches, forward_only=True)
    assert perf.status()["recording"]["state"] == "applied"
    perf.undo()
    steps = lines(folder)
    assert [line.get("graph") for line in steps] == [None] + [True] * 11
    line = steps[5]
    assert (line["step_ms"], line["microbatches"], line["tokens"]) == (180, 4, 32)
    assert {kind: ms for kind, ms in line["device_ms"].items() if ms is not None} == {"data": 60}
    assert {"forward", "backward", "p2p", "grad_sync"} < set(line["device_ms"]) and steps[-1][
        "step_ms"
    ] == 180
    assert capsys.readouterr().err.count("hides their forwards") == 1
    report = report_json(folder)
    assert "CUDA graph" in " ".join(report["notes"]) and report["findings"][0]["cause"] == "data_wait"
    assert report["stages"][0]["compute_ms"] is None and report["stages"][0]["communication_ms"] is None


def test_replays_that_show_no_fault_are_not_called_healthy(patch, graph_step, folder):
    patch(MINDSPEED_PERF_DIR=folder)
    batches = iter([{"tokens": torch.zeros(8)}] * 12 * MICROBATCHES)
    for _ in range(12):
        graph_step(batches)
    perf.undo()
    assert "Cannot tell whether this run has a fault: the steps run as one CUDA graph" in report_text(folder)


def test_garbage_is_collected_between_replays(sim, patch, graph_step, monkeypatch):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 10**6)
    patch(MINDSPEED_PERF_GC=3, MINDSPEED_PERF_RECORD=0)
    batches = slow_batches(sim)
    for _ in range(7):
        graph_step(batches)
    assert perf.status()["gc"]["counters"]["collections"] == 3


def test_python_gets_its_collector_back_when_steps_stop_and_not_during_one(sim, patch, monkeypatch):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 10**6)
    patch(MINDSPEED_PERF_GC=100, MINDSPEED_PERF_RECORD=0, MINDSPEED_PERF_STALL_S=0.1)
    for given_back in (1, 2):
        with perf.record_step():
            pass
        deadline_s = time.monotonic() + 60
        while perf.status()["gc"]["counters"].get("given_back") != given_back:
            assert time.monotonic() < deadline_s
            time.sleep(0.01)
        assert gc.isenabled()
    with mock.patch("time.monotonic", return_value=time.monotonic()):  # No time passes between these two.
        with perf.record_step():
            pass
        step = perf.record_step().__enter__()
    time.sleep(0.3)
    assert not gc.isenabled()
    step.__exit__(None, None, None)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_loader_that_is_drained_before_the_schedule_is_measured(
    sim, megatron, patch, monkeypatch, folder, as_list
):
    patch(MINDSPEED_PERF_DIR=folder)
    rerun = importlib.import_module("megatron.core.rerun_state_machine").RerunDataIterator
    train_step = Trainer._train_step

    def packing_step(self, forward_step, loader, model):
        loader = loader[0] if as_list else loader
        assert isinstance(loader, rerun)  # As the rerun state machine demands.
        return train_step(self, forward_step, rerun(iter([next(loader) for _ in range(MICROBATCHES)])), model)

    monkeypatch.setattr(Trainer, "_train_step", packing_step)
    trainer, loader = Trainer(sim, megatron, monkeypatch), rerun(slow_batches(sim))
    given = [loader] if as_list else loader
    trainer._loader = lambda: given
    trainer.run(12)
    perf.undo()
    line = lines(folder)[5]
    # The last step's optimizer keeps the device busy for the first 5 ms.
    assert (line["host_ms"]["data"], line["device_ms"]["data"], line["tokens"]) == (60, 55, 32)
    finding = report_json(folder)["findings"][0]
    assert finding["cause"] == "data_wait" and finding["gain_fraction"] == pytest.approx(55 / 180, abs=0.01)
    assert not as_list or given[0] is loader


def test_a_loader_that_cannot_be_seen_is_missing_and_none_at_all_is_zero(
    sim, megatron, patch, monkeypatch, folder
):
    patch(MINDSPEED_PERF_DIR=folder)
    monkeypatch.setattr(megatron.parallel_state, "get_pipeline_model_parallel_rank", lambda: 1)
    trainer = Trainer(sim, megatron, monkeypatch)
    trainer._loader = lambda: iter([{}] * MICROBATCHES)
    trainer.run(4)
    trainer._loader, trainer._forward_step = lambda: None, lambda iterator, model: sim.launch(10)
    trainer.run(4)
    perf.undo()
    assert [line["device_ms"].get("data", 0) for line in lines(folder)] == [None] * 4 + [0] * 4
    report = report_json(folder, "--steps", "1:4")
    assert report["stages"][0]["data_ms"] is None and "Data wait is not measured" in report["notes"][-1]


def test_a_loader_that_is_read_by_another_method_is_missing(sim, megatron, patch, monkeypatch, folder):
    patch(MINDSPEED_PERF_DIR=folder)
    trainer = Trainer(sim, megatron, monkeypatch)
    trainer._loader, trainer._forward_step = (
        lambda: slow_batches(sim),
        lambda loader, model: loader.send(None),
    )
    trainer.run(3)
    perf.undo()
    assert lines(folder)[1]["device_ms"]["data"] is None


def test_batches_in_a_new_generator_for_each_step_are_no_loader(sim, patch, graph_step, folder):
    patch(MINDSPEED_PERF_DIR=folder)
    loader = slow_batches(sim)
    for _ in range(4):
        batches = [next(loader) for _ in range(MICROBATCHES)]
        graph_step(batch for batch in batches)
    perf.undo()
    assert lines(folder)[2]["device_ms"]["data"] is None


def test_an_evaluations_loader_is_no_data_wait_and_an_epochs_end_no_failure(sim, patch, graph_step, folder):
    patch(MINDSPEED_PERF_DIR=folder)
    training, validation = slow_batches(sim), iter(torch.utils.data.DataLoader(SlowSamples(sim)))
    for _ in range(3):
        graph_step(training)
        graph_step(validation, forward_only=True)
    with pytest.raises(StopIteration):
        graph_step(iter([]))
    perf.undo()
    assert lines(folder)[1]["device_ms"]["data"] == MICROBATCHES * LOAD_MS
    assert report_json(folder)["health"]["state"] == "finished"


def test_hybrid_context_parallelism_waits_for_peers_outside_the_data_wait(
    sim, megatron, patch, monkeypatch, folder
):
    wrapper_class = importlib.import_module("megatron.core.datasets.data_schedule").HybridCPDataLoaderWrapper
    wrapper, loader = wrapper_class.__new__(wrapper_class), slow_batches(sim)
    wrapper.data_iterator = loader

    def exchange(self):
        batch = next(self.data_iterator)
        sim.host_work(100)
        return batch

    monkeypatch.setattr(wrapper_class, "__next__", exchange)
    patch(MINDSPEED_PERF_DIR=folder)
    trainer = Trainer(sim, megatron, monkeypatch)
    trainer._loader = lambda: wrapper
    trainer.run(3)
    perf.undo()
    assert lines(folder)[1]["host_ms"]["data"] == MICROBATCHES * LOAD_MS and wrapper.data_iterator is loader


def test_a_checkpoint_on_another_thread_is_no_pause(sim, megatron, patch, monkeypatch, folder):
    patch(MINDSPEED_PERF_DIR=folder)
    trainer = Trainer(sim, megatron, monkeypatch)
    trainer.run(2)
    saving, may_end = threading.Event(), threading.Event()
    trainer.in_phase = lambda: (saving.set(), may_end.wait(60))
    saver = threading.Thread(target=trainer.module.save_checkpoint)
    saver.start(), saving.wait(60)
    trainer.run(3)
    may_end.set(), saver.join()
    trainer.run(2)
    perf.undo()
    assert {line["step_ms"] for line in lines(folder)[1:-1]} == {125}


@pytest.mark.slow
def test_a_compiled_forward_may_read_its_iterator(megatron, patch, monkeypatch, sim):
    class Ones:
        def __next__(self):
            return torch.ones(2)

    patch()
    trainer, graphs = Trainer(sim, megatron, monkeypatch), []
    trainer._loader = Ones
    torch._dynamo.reset()
    trainer._forward_step = torch.compile(
        lambda loader, model: next(loader).sin(),
        fullgraph=True,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
    )
    with mock.patch.object(torch.cuda, "is_available", bool):  # Or the compiler asks for its generator.
        trainer.run(2)
    assert len(graphs) == 1


def test_torchs_loader_is_timed_in_any_loop_but_not_on_a_prefetching_thread(sim, patch, folder):
    patch(MINDSPEED_PERF_DIR=folder)
    batches = iter(torch.utils.data.DataLoader(SlowSamples(sim), batch_size=2))
    for _ in range(4):
        next(batches)
        with perf.record_step():
            prefetch = threading.Thread(target=next, args=(batches,))
            prefetch.start(), prefetch.join()
    perf.undo()
    assert lines(folder)[1]["device_ms"]["data"] == 2 * LOAD_MS


def test_the_iterator_that_a_step_gets_copies_and_pickles_as_the_real_one(sim, megatron, patch, monkeypatch):
    patch()
    trainer, copies = Trainer(sim, megatron, monkeypatch, microbatches=1), []
    trainer._loader = lambda: iter(range(3))

    def forward_step(iterator, model):
        copies.extend([copy.copy(iterator), copy.deepcopy(iterator), pickle.loads(pickle.dumps(iterator))])

    trainer._forward_step = forward_step
    trainer.run(1)
    assert [list(one) for one in copies] == [[0, 1, 2]] * 3


PLAIN_LOOP = """
    import contextlib, sys
    import mindspeed_perf.patch
    import torch

    def train(steps, mark):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        for _ in range(steps):
            with mark():
                optimizer.step()

    train(1, contextlib.nullcontext)  # As Megatron does when it loads a checkpoint.
    train(10, mindspeed_perf.record_step if sys.argv[1] == "marked" else contextlib.nullcontext)
"""


@pytest.mark.slow
@pytest.mark.parametrize("loop, rank, notices", [("plain", "0", 1), ("plain", "1", 0), ("marked", "0", 0)])
def test_rank_0_says_once_that_a_plain_loop_is_not_recorded(loop, rank, notices):
    # The notice needs a hook on torch, which the case that expects it loads after us.
    output = run_python(PLAIN_LOOP, env={"RANK": rank}, args=[loop], warm=not notices).check().output
    assert output.count("nothing is recorded; put `with mindspeed_perf.record_step():`") == notices


def test_a_loader_that_only_we_hold_is_let_go_at_exit(monkeypatch):
    """Or multiprocessing's exit handler could wait for ever for its workers."""
    at_exit, batches = [], (batch for batch in range(3))
    monkeypatch.setattr("atexit.register", at_exit.append)
    timing, alive = LoaderTiming(Guard("recording")), weakref.ref(batches)
    timing.watched(batches, "step")
    del batches
    for handler in at_exit:
        handler()
    assert alive() is None
