"""Real `pretrain()` in CPU mode: the same losses with and without us, and every patch seen acting."""

import json
import re

import pytest

from tests.support.launch import JOBS, pretrain

pytestmark = pytest.mark.slow

RAMP = "--rampup-batch-size 4 2 24 --train-samples 48"
LAYOUTS = {
    "two stages": ("0.17.1", ""),
    "newest release": ("0.21.0", ""),
    "interleaved": ("0.17.1", "--num-layers-per-virtual-pipeline-stage 1"),
    "data parallel": (
        "0.17.1",
        "--pipeline-model-parallel-size 1 --use-distributed-optimizer "
        "--overlap-grad-reduce --overlap-param-gather",
    ),
    "ramp-up": ("0.17.1", RAMP),
}


def statuses(run):
    return [json.loads(text) for text in re.findall(r"^status (.*)$", run.output, re.MULTILINE)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_losses_are_identical_and_every_patch_acts(tmp_path, layout):
    version, flags = LAYOUTS[layout]
    options = {"megatron": version, "script": JOBS / "status_job.py"}
    flags += " --timing-log-level 2"
    stock = pretrain(tmp_path / "stock", flags, patched=False, **options).check()
    ours = pretrain(tmp_path / "ours", flags, env={"VIRTUAL_VRAM_SIZE": "4"}, **options).check()

    assert ours.losses == stock.losses and len(ours.losses) >= 6
    assert len(statuses(ours)) == 2 and "warning on rank" not in ours.output
    for status in statuses(ours):
        assert {status[name]["state"] for name in ("microbatches", "timers", "memory")} == {"applied"}
        assert status["microbatches"]["counters"]["builds"] >= 1
        assert status["timers"]["counters"]["timers"] >= 8
        assert status["memory"]["counters"]["cleanings"] >= 6 * 6
    timer_names = r"^ +([a-z/-]+) \.+: \("
    assert re.findall(timer_names, ours.output, re.MULTILINE) == re.findall(
        timer_names, stock.output, re.MULTILINE
    )
    assert "forward-compute ...." in ours.output
    assert len(re.findall(rf"\[mindspeed_perf\].*Megatron {version}", ours.output)) == 1


def test_a_ramp_saved_with_us_resumes_with_and_without_us(tmp_path):
    flags = f"{RAMP} --save saved --save-interval 100 --ckpt-format torch"
    whole = pretrain(tmp_path / "whole", RAMP, patched=False).check()
    first = pretrain(tmp_path, f"{flags} --exit-interval 3").check()
    without_us = pretrain(tmp_path, f"{RAMP} --load saved --ckpt-format torch", patched=False).check()
    second = pretrain(tmp_path, f"{flags} --load saved").check()
    assert list(first.losses) == [1, 2, 3]
    assert {**first.losses, **second.losses} == {**first.losses, **without_us.losses} == whole.losses


def test_the_newest_release_warns_of_its_ignored_ramp_and_rebuilds_from_either_source(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import mindspeed_perf as perf\n"
        "from tests.jobs import pretrain_job\n"
        "pretrain_job.main()\n"
        "from megatron.core.num_microbatches_calculator import get_num_microbatches\n"
        "from megatron.training.global_vars import get_args, get_run_config\n"
        "for source, size in ((get_run_config().train, 12), (get_args(), 20)):\n"
        "    source.global_batch_size = size\n"
        "    perf.rebuild_num_microbatches_calculator()\n"
        "    print('rebuilt', get_num_microbatches())\n"
    )
    run = pretrain(tmp_path, RAMP, megatron="0.21.0", nproc=1, script=script).check()
    assert '--step-batch-size-schedule "0:4 384:6 768:8"' in run.output
    assert re.findall(r"rebuilt (\d+)", run.output) == ["6", "10"]
