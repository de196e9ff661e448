"""CPU mode changes torch for a whole process, so each test of it runs in a new one."""

from __future__ import annotations

import math

import pytest

from mindspeed_perf import cpu_mode
from tests.support.launch import JOBS, pretrain, run_python, torchrun

pytestmark = pytest.mark.slow

NOTICE = "[mindspeed_perf] CPU mode is on"


def test_it_is_never_on_unless_asked_for(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "from mindspeed_perf import cpu_mode\n"
        "assert not cpu_mode.is_enabled()\n"
        "assert torch.cuda.is_available.__module__ == 'torch.cuda'\n"
    )
    code = f"from mindspeed_perf.cli import main; main(['run', {str(script)!r}])"
    assert NOTICE not in run_python(code).check().output


def test_it_says_once_that_it_is_on_and_redirects_torch():
    code = """
        import sys
        from mindspeed_perf import cpu_mode
        from mindspeed_perf.runtime import device
        cpu_mode.enable()
        import torch
        zeros = torch.zeros
        cpu_mode.enable()
        assert torch.zeros is zeros
        assert not any(name.startswith("megatron") for name in sys.modules)

        assert torch.cuda.is_available() and device.current().kind == "cpu"
        assert not eval("cuda.is_available()", {"__name__": "torch.optim", "cuda": torch.cuda})
        for place in ("cuda", "cuda:1", 0, torch.device("cuda", 0), torch.cuda.current_device()):
            made = torch.ones(2, device=place, pin_memory=True)
            assert made.to(place).cuda().new_zeros(1, device=place).device.type == "cpu"
        assert made.type() == "torch.cuda.FloatTensor"
        assert made.type("torch.cuda.LongTensor").dtype == torch.int64
        with torch.device("meta"):
            assert torch.empty(1).is_meta
        script = torch.jit.CompilationUnit("def f(x):\\n  return torch.ones_like(x)\\n")
        assert script.f(made).sum() == 2

        accelerator = torch.accelerator
        assert accelerator.is_available() and accelerator.device_count() == 1
        assert not eval("accelerator.is_available()", {"__name__": "torch.optim", "accelerator": accelerator})
        accelerator.set_device_index(0)
        with accelerator.device_index(0):
            for place in (accelerator.current_accelerator(), accelerator.current_device_index()):
                assert torch.ones(2, device=place).device.type == "cpu"
        assert accelerator.current_stream() is torch.cuda.current_stream()
        for name in ("synchronize", "empty_cache", "empty_host_cache", "reset_peak_memory_stats"):
            getattr(accelerator, name)()
        assert accelerator.max_memory_allocated() == accelerator.memory.memory_reserved(0) == 0
        assert accelerator.get_memory_info() == torch.cuda.mem_get_info()

        state = torch.cuda.get_rng_state()
        drawn = torch.rand(4, device="cuda")
        torch.cuda.set_rng_state(state)
        next(iter(torch.utils.data.DataLoader([1, 2])))
        assert torch.equal(torch.rand(4), drawn), "iter(DataLoader) advanced dropout's generator"
    """
    assert run_python(code, megatron="0.17.1", env={"MINDSPEED_PERF": "0"}).check().output.count(NOTICE) == 1


def test_spawned_children_and_theirs_have_it_before_they_import_the_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, torch\n"
        "from mindspeed_perf import cpu_mode\n"
        "if __name__ == '__main__':\n"
        "    cpu_mode.enable()\n"
        "made = torch.ones(2, device='cuda')\n"
        "def descend(methods):\n"
        "    print('has CPU mode', cpu_mode.is_enabled(), flush=True)\n"
        "    if methods:\n"
        "        context = multiprocessing.get_context(methods[0])\n"
        "        child = context.Process(target=descend, args=(methods[1:],))\n"
        "        child.start()\n"
        "        child.join()\n"
        "if __name__ == '__main__':\n"
        "    descend(['spawn', 'forkserver'])\n"
    )
    output = run_python(script).check().output
    assert (output.count("has CPU mode True"), output.count(NOTICE)) == (3, 1), output


def test_an_asynchronous_save_finishes_in_its_spawned_worker(tmp_path):
    flags = "--async-save --use-persistent-ckpt-worker --async-strategy mcore --save saved --save-interval 3"
    run = pretrain(tmp_path, flags, nproc=1, timeout=180).check()
    assert (tmp_path / "saved" / "latest_checkpointed_iteration.txt").read_text() == "6"
    assert run.output.count(NOTICE) == 1


@pytest.mark.parametrize(
    ("flags", "preset", "expected"),
    [
        ("--tensor-model-parallel-size 2", None, "1"),
        ("--tensor-model-parallel-size 2", "8", "8"),
        ("--use-torch-fsdp2", None, None),
        ("--use-megatron-fsdp --bf16", None, None),
        ("--use-custom-fsdp --bf16", None, None),
        ("--pipeline-model-parallel-comm-backend=ucc", None, None),
        ("--pipeline-model-parallel-comm-backend nccl --save ucc", None, "1"),
    ],
)
def test_one_connection_is_the_default_unless_megatron_refuses_it(monkeypatch, flags, preset, expected):
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": preset} if preset else {}
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("sys.argv", ["train.py", *flags.split()])
    cpu_mode._satisfy_connections_check()
    assert environment.get("CUDA_DEVICE_MAX_CONNECTIONS") == expected


def test_a_plain_core_loop_that_asks_for_nccl_trains_on_gloo():
    output = torchrun(JOBS / "core_loop_job.py", patched=False).check().output
    assert output.count(NOTICE) == 1
    assert "the loss fell on gloo" in output


def test_a_job_that_ends_right_after_a_collective_exits_cleanly(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "torch.distributed.init_process_group('nccl')\n"
        "sys.setswitchinterval(100)\n"  # So that gloo's thread is still waiting for Python's lock at the end.
        "work = torch.distributed.all_reduce(torch.ones(4), async_op=True)\n"
        "future = work.get_future().then(lambda done: None)\n"
        "sum(range(30_000_000))\n"
    )
    run = torchrun(script, patched=False)
    assert run.returncode == 0 and "terminate called" not in run.output, run.output


def test_the_interleaved_schedule_resumes_with_the_same_losses(tmp_path):
    """Sends that gloo reads late would give NaN here, and a shared generator other dropout masks."""
    flags = "--num-layers-per-virtual-pipeline-stage 1 --ckpt-format torch"
    whole = pretrain(tmp_path, f"{flags} --save saved --save-interval 3", patched=False).check()
    resumed = pretrain(tmp_path, f"{flags} --load saved --ckpt-step 3", patched=False).check()
    assert all(map(math.isfinite, whole.losses.values()))
    assert whole.losses[6] < whole.losses[1]
    assert resumed.losses == {step: whole.losses[step] for step in (4, 5, 6)}
    assert "CPU RNG state changed" not in whole.output


def test_the_newest_wheel_trains_with_tensor_parallelism(tmp_path):
    flags = "--pipeline-model-parallel-size 1 --tensor-model-parallel-size 2"
    losses = pretrain(tmp_path, flags, megatron="0.21.0", patched=False).check().losses
    assert losses[6] < losses[1]


@pytest.mark.parametrize("release", ["0.17.1", "0.21.0"])
def test_the_moe_dispatchers_agree_with_each_other(release):
    output = torchrun(JOBS / "moe_layer_job.py", megatron=release, patched=False).check().output
    assert output.count("the dispatchers agree") == 2 * 8  # Ranks and cases.


def test_torchs_fsdp2_trains_under_megatron(tmp_path):
    """Not on 0.17.1, whose FSDP2 wrapper raises a TypeError in finish_grad_sync on any device."""
    flags = "--pipeline-model-parallel-size 1 --use-torch-fsdp2 --untie-embeddings-and-output-weights"
    run = pretrain(tmp_path, flags, megatron="0.21.0", env={"CUDA_DEVICE_MAX_CONNECTIONS": None}).check()
    assert run.losses[6] < 0.9 * run.losses[1]
