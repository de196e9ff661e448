"""What MindSpeed and MindSpeed-LLM do to Megatron, acted out on the real wheel and in simulated jobs."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

import mindspeed_perf as perf
from tests.support.in_process import Trainer
from tests.support.launch import run_python
from tests.support.runs import lines, report_json
from tests.support.synthetic_job import Job, StageImbalance, write_run

HEAVY_END = Job(stages=4, steps=8, layers=24, fault=StageImbalance(factor=1.5))
LLM = {"mindspeed_llm": "unknown"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(megatron, patch, sim, monkeypatch, folder):
    def start(**arguments):
        patch(MINDSPEED_PERF_DIR=folder)
        return Trainer(sim, megatron, monkeypatch, **arguments)

    return start


def finish(trainer):
    trainer.sim.wait_until(trainer.sim.busy_until_ms)
    perf.undo()


def imbalance_of(folder, **changes):
    write_run(folder, HEAVY_END.but(**changes))
    return next(item for item in report_json(folder)["findings"] if item["cause"] == "stage_imbalance")


def test_dualpipev_reports_its_microbatches_and_its_variant(start, folder):
    trainer = start(schedules_method="dualpipev", moe_fb_overlap=True)
    sizes = SimpleNamespace(global_batch_size=8, micro_batch_size=2, data_parallel_size=1)
    perf.rebuild_num_microbatches_calculator(sizes)
    trainer.run(4)
    finish(trainer)
    report = report_json(folder)
    assert (report["schedule"], report["layout"]["microbatches"]) == ("dualpipev", 4)
    assert lines(folder, "run")[-1]["arguments"]["moe_fb_overlap"] is True


def test_mindspeeds_own_layer_placement_reaches_the_header(start, folder):
    trainer = start(pipeline_num_transformer_layers=[[3], [1]])
    trainer.run(2)
    finish(trainer)
    assert lines(folder, "run")[-1]["arguments"]["pipeline_num_transformer_layers"] == [[3], [1]]


def test_layers_that_mindspeed_places_are_not_taken_for_an_even_split(folder):
    finding = imbalance_of(folder, arguments={"pipeline_num_transformer_layers": [[5], [5], [5], [9]]})
    assert finding["flags"] is None and "--pipeline-num-transformer-layers" in finding["advice"]


def test_mindspeed_alone_is_not_advised_the_layer_list_of_its_tuner(folder):
    finding = imbalance_of(folder, versions={"mindspeed": "2.0.0"}, arguments={"num_layer_list": None})
    assert finding["flags"][0] == "--decoder-first-pipeline-num-layers"


def test_the_layer_list_takes_the_place_of_megatrons_flags(folder):
    finding = imbalance_of(folder, versions=LLM, arguments={"decoder_first_pipeline_num_layers": 6})
    assert finding["flags"][0] == "--num-layer-list"
    assert "in place of --decoder-first-pipeline-num-layers." in finding["advice"]


@pytest.mark.parametrize("versions", [{}, LLM], ids=["megatron", "mindspeed-llm"])
def test_an_advised_split_keeps_recomputed_groups_whole(folder, versions):
    arguments = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    finding = imbalance_of(folder, versions=versions, arguments=arguments, fault=StageImbalance(factor=2.2))
    assert {count % 2 for count in finding["figures"]["advised_layers"]} == {0}


class Adaptor:
    """Replaces `train_step` as MindSpeed does under DualPipeV: by name and identity, in every module."""

    def __init__(self, trainer, monkeypatch):
        self.training, self.stock, self.applied, self.steps = (
            trainer.module,
            trainer.module.train_step,
            None,
            0,
        )
        self.home, patch_utils = ModuleType("mindspeed.dualpipev"), ModuleType("mindspeed.patch_utils")
        self.home.train_step = self.wanted = lambda *arguments: self._train_step(trainer, *arguments)
        methods = {name: staticmethod(getattr(self, name)) for name in ("apply_patches", "remove_patches")}
        self.manager = patch_utils.MindSpeedPatchesManager = type("Manager", (), methods)
        for module in (self.home, patch_utils):
            monkeypatch.setitem(sys.modules, module.__name__, module)

    def _train_step(self, trainer, *arguments):
        self.steps += 1
        return Trainer._train_step(trainer, *arguments)

    def apply_patches(self):
        current, self.applied = self.training.train_step, self.wanted or self.stock
        for module in (self.training, self.home):
            if module.train_step is current:
                module.train_step = self.applied

    def remove_patches(self):
        if self.training.train_step is self.applied:
            self.training.train_step = self.stock
        self.wanted = None

    def repatch(self):
        self.manager().remove_patches()
        self.manager().apply_patches()
        self.wanted = self.home.train_step
        self.manager().apply_patches()


def test_a_repatch_in_training_keeps_mindspeeds_step_and_loses_none(
    megatron, patch, sim, monkeypatch, folder
):
    trainer = Trainer(sim, megatron, monkeypatch)
    adaptor = Adaptor(trainer, monkeypatch)
    adaptor.manager.apply_patches()
    patch(MINDSPEED_PERF_DIR=folder)
    trainer.timers("interval-time", log_level=0)
    trainer.run(2)
    adaptor.repatch()
    trainer.run(2)
    finish(trainer)
    assert adaptor.steps == 4
    assert [(line["step"], line["microbatches"]) for line in lines(folder)] == [(n, 4) for n in (1, 2, 3, 4)]
    assert trainer.module.train_step is adaptor.home.train_step is adaptor.applied


@pytest.mark.parametrize("given", [None, 12])
def test_two_stages_are_split_by_the_first_flag_alone(folder, given):
    """Megatron 0.12.1 divides by the number of middle stages when it is given both ends."""
    finding = imbalance_of(folder, stages=2, arguments={"decoder_last_pipeline_num_layers": given})
    first = finding["figures"]["advised_layers"][0]
    assert first > 12 and finding["flags"] == ["--decoder-first-pipeline-num-layers", str(first)]
    assert ("in place of --decoder-last-pipeline-num-layers." in finding["advice"]) == bool(given)


@pytest.mark.slow
def test_cpu_mode_lets_megatron_0_8_shard_its_optimizer_without_apex():
    run = run_python(
        """
        from mindspeed_perf import cpu_mode
        cpu_mode.enable()
        from megatron.core import optimizer
        print(optimizer.distrib_optimizer.HAVE_APEX_OR_TE, optimizer.distrib_optimizer.Adam is optimizer.Adam)
        """,
        megatron="0.8.0",
        warm=True,
    )
    assert run.returncode == 0 and "True True" in run.output, run.output
