"""The patch's life: import orders, status, displacement and undo."""

import functools
import json
import sys
from types import ModuleType

import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime.features.calculator import ML_VERSION
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.hooks import Hook
from mindspeed_perf.schema.errors import SettingError
from mindspeed_perf.stacks.hook_targets import Target
from tests.support.in_process import Trainer
from tests.support.launch import run_python


def states():
    return {name: entry["state"] for name, entry in perf.status().items()}


def python(code, **options):
    run = run_python(code, **options)
    assert run.returncode == 0, run.output
    return run.output


@pytest.mark.parametrize("installed", [None, "0.17.1"])
def test_the_import_loads_neither_torch_nor_megatron(installed):
    output = python(
        """
        import sys, mindspeed_perf, mindspeed_perf.patch
        print([name for name in sys.modules if name.split(".")[0] in ("torch", "megatron", "numpy")])
        print(mindspeed_perf.status()["timers"]["state"])
        """,
        megatron=installed,
    )
    assert output.split() == ["[]", "pending"]


def test_the_calculator_works_with_no_megatron_and_no_torch():
    output = python(
        """
        import sys, types
        sys.modules["torch"] = None
        import mindspeed_perf.patch
        from mindspeed_perf.microbatches import *
        args = types.SimpleNamespace(global_batch_size=64, micro_batch_size=2, data_parallel_size=4)
        rebuild_num_microbatches_calculator(args)
        print(get_num_microbatches())
        """
    )
    assert output.strip() == "8"


@pytest.mark.parametrize("label, package", [("1.0", "megatron"), ("1.2", "megatron.training")])
@pytest.mark.parametrize("ours_first", [True, False])
def test_the_layouts_that_no_wheel_has(tmp_path, label, package, ours_first):
    """Through 0.7 the builder lay outside megatron.core, and global_vars held a copy of it."""
    folder = tmp_path.joinpath(*package.split("."))
    folder.mkdir(parents=True)
    (folder / "microbatches.py").write_text(
        "from mindspeed_perf.runtime.features.calculator.built_in import BuiltInCalculator\n"
        "from mindspeed_perf.stacks.batch_sizes import BatchSizes\n"
        "def build_num_microbatches_calculator(args):\n"
        "    assert args.rampup_batch_size is None and args.rank == 0\n"
        "    return BuiltInCalculator(BatchSizes.of(args))\n"
    )
    (folder / "global_vars.py").write_text(
        "from .microbatches import build_num_microbatches_calculator as copy\n"
    )
    imports = ["import mindspeed_perf.patch", f"import {package}.global_vars as holder"]
    output = python(
        f"""
        import sys, types, mindspeed_perf as perf
        sys.path.insert(0, {str(tmp_path)!r})
        {"; ".join(imports if ours_first else imports[::-1])}
        args = types.SimpleNamespace(global_batch_size=64, micro_batch_size=2, data_parallel_size=4)
        perf.rebuild_num_microbatches_calculator(args)
        holder.copy(types.SimpleNamespace(**vars(args), rank=0, rampup_batch_size=None))
        print(holder._GLOBAL_NUM_MICROBATCHES_CALCULATOR.get())
        print(perf.status()["microbatches"]["counters"]["builds"])
        """,
        env={"ML_VERSION": label},
    )
    assert output.split() == ["8", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("ours_first", [True, False])
def test_an_adaptor_and_we_keep_both_sets_of_patches_in_either_order(ours_first):
    adaptor = """
        import functools, megatron.core.timers as stock
        seen = []
        def spy(call):
            return functools.wraps(call)(lambda *a, **k: (seen.append(1), call(*a, **k))[1])
        stock.Timers.__call__ = spy(stock.Timers.__call__)
        from megatron.core.timers import Timer as Alias
        """
    ours = "\n        import mindspeed_perf.patch\n"
    output = python(
        (ours + adaptor if ours_first else adaptor + ours)
        + """
        import json, mindspeed_perf
        from tests.support.simulated_device import SimulatedDevice
        with SimulatedDevice("npu", transfer_to_npu=True).installed() as sim:
            timer = stock.Timers(2, "max")("x")
            timer.start(), sim.launch(3), timer.stop()
            print(json.dumps([len(seen), type(timer) is Alias, timer.elapsed(), sim.calls["synchronize"]]))
        """,
        megatron="0.17.1",
        warm=True,
    )
    assert json.loads(output.splitlines()[-1]) == [1, True, 0.003, 0]
    assert "device npu" in output and "Megatron 0.17.1" in output


def test_twice_is_once_and_undo_restores_every_original(megatron, patch, sim, monkeypatch):
    calculators = megatron.num_microbatches_calculator
    user = ModuleType("user")
    user.renamed = megatron.timers.Timer
    monkeypatch.setitem(sys.modules, "user", user)
    owners = (megatron.timers, megatron.timers.Timers, calculators, user)
    originals = [dict(vars(owner)) for owner in owners]
    patch()
    once = [dict(vars(owner)) for owner in owners]
    patch()
    assert all(vars(owner) == after != before for owner, before, after in zip(owners, originals, once))
    trainer = Trainer(sim, megatron, monkeypatch)
    trainer.run(1)
    assert states()["microbatches"] == states()["timers"] == states()["memory"] == "applied"
    perf.undo()
    assert [dict(vars(owner)) for owner in owners] == originals
    assert isinstance(trainer.module.train_step, functools.partial) and set(states().values()) == {"skipped"}


def test_the_master_switch_turns_everything_off(megatron, patch):
    original = megatron.timers.Timer
    patch(MINDSPEED_PERF="0", ML_VERSION="nonsense")
    assert megatron.timers.Timer is original
    assert {entry["reason"] for entry in perf.status().values()} == {"MINDSPEED_PERF=0"}


@pytest.mark.parametrize("rank, lines", [("0", 1), ("1", 0)])
def test_rank_0_prints_one_line(megatron, patch, sim, monkeypatch, capsys, rank, lines):
    patch(RANK=rank)
    Trainer(sim, megatron, monkeypatch).run(3)
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == lines
    assert all(f"device {sim.kind}" in line and "0.17.1" in line and "timers" in line for line in printed)


@pytest.mark.parametrize("keeps_ours", [False, True])
def test_a_displaced_step_hook_is_put_back_and_counts_once(
    megatron, patch, make_sim, monkeypatch, keeps_ours
):
    sim = make_sim(total_gib=4)
    patch()
    trainer = Trainer(sim, megatron, monkeypatch)
    ours = trainer.module.evaluate
    trainer.module.evaluate = (lambda: ours()) if keeps_ours else (lambda: None)
    assert states()["memory"] == "displaced" and "evaluate" in perf.status()["memory"]["reason"]
    trainer.run(1)
    sim.reset_counters()
    trainer.module.evaluate()
    assert states()["memory"] == "applied" and sim.calls["empty_cache"] == 2


def test_another_librarys_timer_class_is_respected_and_reported(megatron, patch, sim, monkeypatch, capsys):
    theirs = type("Theirs", (megatron.timers.Timer,), {})
    patch()
    with monkeypatch.context() as displacing:
        displacing.setattr(megatron.timers, "Timer", theirs)
        trainer = Trainer(sim, megatron, monkeypatch, level=2)
        trainer.run(3)
        assert type(trainer.timers("optimizer")) is theirs and states()["timers"] == "displaced"
    assert capsys.readouterr().err.count("timers is displaced") == 1


@pytest.mark.parametrize(
    "text, label",
    [
        (" 2.3.0\r", "2.3.0"),
        ("v2.3", "2.3.0"),
        ("1.0", "1.0"),
        ("1.0.0", "1.0.0"),
        ("", None),
        ("Auto", None),
    ],
)
def test_ml_version_spellings(monkeypatch, text, label):
    monkeypatch.setenv("ML_VERSION", text)
    assert ML_VERSION.read() == label


@pytest.mark.parametrize(
    "variable, text, accepted",
    [
        ("ML_VERSION", "1.1.0", "26.1.0"),
        ("MINDSPEED_PERF", "maybe", "1 or 0"),
        ("MINDSPEED_PERF_CLEAN", "sometimes", "always"),
        ("VIRTUAL_VRAM_SIZE", "nan", "GiB"),
        ("MINDSPEED_PERF_EVENTS", "1", "from 4"),
    ],
)
def test_a_bad_setting_stops_the_import(patch, variable, text, accepted):
    with pytest.raises(SettingError, match=rf"{variable}='{text}'.*{accepted}"):
        patch(**{variable: text})


def test_an_unknown_label_names_the_installed_megatron_too(patch):
    with pytest.raises(SettingError, match=r"'3\.0'.*Megatron 0\.17\.1 is installed.*ML_VERSION=auto"):
        patch(ML_VERSION="3.0")


def test_a_method_written_in_cpp_still_binds_after_its_hook_is_removed():
    from torch.distributed import ProcessGroup

    before = vars(ProcessGroup)["allreduce"]
    target = Target("torch.distributed.distributed_c10d", "ProcessGroup.allreduce")
    hook = Hook(target, [Guard("test")], lambda original: lambda *args: original(*args))
    hook.install()
    assert hook.in_place
    hook.remove()
    assert vars(ProcessGroup)["allreduce"] is before
