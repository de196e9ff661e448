from __future__ import annotations

import re
from pathlib import Path

import pytest

from mindspeed_perf.cli import main
from mindspeed_perf.demo.progress import Progress
from tests.support.launch import start_python
from tests.support.runs import lines


def demo(tmp_path, *words, megatron="0.17.1", **env):
    command = ["-m", "mindspeed_perf", "demo", *words]
    with start_python(command, megatron, {"TMPDIR": str(tmp_path), **env}, cwd=tmp_path) as running:
        return running.wait()


@pytest.mark.slow
def test_it_shows_a_falling_loss_and_the_timers_and_keeps_the_rest_in_a_file(tmp_path):
    output = demo(tmp_path, "--steps", 10).check().output
    losses = [float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.MULTILINE)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 1
    assert re.search(r"^\[mindspeed_perf\] .*Megatron 0\.17\.1", output, re.MULTILINE)
    assert "forward-compute" in output
    assert "on held-out text" in output
    assert (
        "in theory" in output and "forward-compute" in Path(output.split("timeline: ")[1].strip()).read_text()
    )
    assert len(output.splitlines()) < 90
    (log,) = tmp_path.glob("mindspeed-perf-demo-*.log")
    assert "end of arguments" in log.read_text()


@pytest.mark.slow
def test_a_fault_is_planted_in_the_job_that_is_watched_and_the_report_is_shown(tmp_path):
    """What the report finds is checked in virtual time, by test_planted_faults.py. Real time varies."""
    output = demo(tmp_path, "--plant", "stage_imbalance", "--steps", 10, "--watch").check().output
    assert "Waiting for the run to start" in output and "| finished | step 10 of 10 |" in output
    assert "Planted: the last stage has a heavy output layer" in output
    (run,) = tmp_path.glob("mindspeed_perf_runs/*")
    assert lines(run, "run")[-1]["arguments"]["plant_layer_ms"] == 5 and "steps 4 to 10" in output
    assert "stage_imbalance" in next(tmp_path.glob("mindspeed-perf-demo-*.log")).read_text()


def test_an_unknown_fault_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--plant", "gremlins"])
    assert "slow_rank" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_job_shows_its_cause(tmp_path):
    result = demo(tmp_path, MINDSPEED_PERF_CLEAN="sometimes")
    assert result.returncode != 0
    assert "MINDSPEED_PERF_CLEAN" in result.output
    assert "the full log is" in result.output


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), (b"", "is empty"), (b"short", "has only 5 bytes")]
)
def test_unusable_text_is_refused(tmp_path, capsys, content, cause):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", "--text", str(path)]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert str(path) in message


def test_no_steps_is_refused(capsys):
    assert main(["demo", "--steps", "0"]) == 2
    assert "--steps 1 or more" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("megatron", "cause"), [(None, "none is installed"), ("0.12.1", "not 0.12.1")])
def test_a_megatron_without_pretrain_is_refused(tmp_path, megatron, cause):
    result = demo(tmp_path, megatron=megatron)
    assert result.returncode == 2
    assert cause in result.output
    assert "megatron-core==0.17.1" in result.output


def test_the_summary_has_the_last_training_timers_and_not_those_of_evaluation():
    progress = Progress()
    for name, times in [
        ("forward-backward", "1.0, 2.0"),
        ("forward-backward", "3.0, 4.0"),
        ("evaluate", "9, 9"),
    ]:
        progress.show("(min, max) time across ranks (ms):")
        progress.show(f"    {name} ......: ({times})")
    assert progress.summary()[-1].split() == ["forward-backward", "3.00", "4.00"]
