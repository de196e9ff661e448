"""Real `pretrain()` in CPU mode: the same losses with and without us, and every patch seen acting."""

import ast
import json
import re

import pytest

from mindspeed_perf.schema.spans import LAUNCH_ONLY, SpanKind
from tests.support.launch import JOBS, pretrain
from tests.support.runs import lines, report_json, spans_of, timeline

pytestmark = pytest.mark.slow

RAMP = "--rampup-batch-size 4 2 24 --train-samples 48"
LAYOUTS = {
    "two stages": ("0.17.1", ""),
    "newest release": ("0.21.0", "--timing-log-level 2"),
    "interleaved": ("0.17.1", "--num-layers-per-virtual-pipeline-stage 1"),
    "data parallel": (
        "0.17.1",
        "--pipeline-model-parallel-size 1 --use-distributed-optimizer "
        "--overlap-grad-reduce --overlap-param-gather",
    ),
    "ramp-up": ("0.17.1", f"{RAMP} --timing-log-level 2"),
}


def statuses(run):
    return [json.loads(text) for text in re.findall(r"^status (.*)$", run.output, re.MULTILINE)]


def blocking_calls(run, rank):
    return dict(ast.literal_eval(re.search(rf"^calls {rank} (.*)$", run.output, re.MULTILINE)[1]))


def check_record(folder, losses, layout):
    chunks, stages = 1 + (layout == "interleaved"), 1 + (layout != "data parallel")
    assert {line["step"]: line["loss"] for line in lines(folder, rank=1)} == pytest.approx(losses, rel=1e-5)
    last = lines(folder)[5]
    microbatches = last["batch_size"] // 2 // (3 - stages)
    assert (last["microbatches"], last["tokens"]) == (microbatches, microbatches * 2 * 32)

    step = timeline(folder, 6)
    place = {}
    for index, span in enumerate(step.spans):
        if span["kind"] in (SpanKind.FORWARD, SpanKind.BACKWARD) and (stages == 2 or step.column[index] == 0):
            place[span["microbatch"], span["kind"], span["chunk"] * stages + step.column[index]] = index
    depths = range(stages * chunks)
    assert len(place) == microbatches * 2 * len(depths)
    for microbatch in range(microbatches):
        path = [place[microbatch, SpanKind.FORWARD, depth] for depth in depths]
        path += [place[microbatch, SpanKind.BACKWARD, depth] for depth in reversed(depths)]
        assert all(step.end_ms[path[:-1]] <= step.start_ms[path[1:]])
    assert len(step.messages.forward) == 2 * microbatches * (len(depths) - 1)
    for kind in (SpanKind.GRAD_SYNC, SpanKind.OPTIMIZER):
        assert len(spans_of(step, kind)) == 1
    assert bool(len(spans_of(step, SpanKind.PARAM_WAIT))) == (layout == "data parallel")
    launches = spans_of(step, SpanKind.P2P)["flags"] & LAUNCH_ONLY
    assert launches.any() == bool(len(spans_of(step, SpanKind.P2P_WAIT))) == (layout == "interleaved")
    assert all(step.messages.recv_done >= 0)
    report = report_json(folder)
    assert (report["ranks"], report["missing_ranks"], report["notes"]) == (2, [], [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_losses_are_identical_and_every_patch_acts(tmp_path, layout):
    version, flags = LAYOUTS[layout]
    options = {"megatron": version, "script": JOBS / "status_job.py"}
    stock = pretrain(tmp_path / "stock", flags, patched=False, **options).check()
    env = {"VIRTUAL_VRAM_SIZE": "4", "MINDSPEED_PERF_DIR": tmp_path / "run"}
    ours = pretrain(tmp_path / "ours", flags, env=env, **options).check()

    assert ours.losses == stock.losses and len(ours.losses) >= 6
    assert len(statuses(ours)) == 2 and "warning on rank" not in ours.output
    for status in statuses(ours):
        assert {status[name]["state"] for name in ("microbatches", "timers", "memory", "recording")} == {
            "applied"
        }
        assert status["microbatches"]["counters"]["builds"] >= 1
        assert status["timers"]["counters"]["timers"] >= 4
        assert status["memory"]["counters"]["cleanings"] >= 6 * 6
    timer_names = re.compile(r"^ +([a-z/-]+) \.+: \(", re.MULTILINE)
    assert sorted(timer_names.findall(ours.output)) == sorted(timer_names.findall(stock.output))
    assert ("forward-compute" in timer_names.findall(ours.output)) == ("level 2" in flags)
    assert len(re.findall(rf"\[mindspeed_perf\].*Megatron {version}", ours.output)) == 1

    for rank in (0, 1):
        ours_calls, stock_calls = (blocking_calls(run, rank) for run in (ours, stock))
        saved = stock_calls.pop("synchronize") - ours_calls.pop("synchronize")
        assert ours_calls == stock_calls and ours_calls["barrier"] > 0
        assert saved > 40 if "level 2" in flags else saved == 0
    check_record(tmp_path / "run", ours.losses, layout)
    assert not list((tmp_path / "stock").iterdir())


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
