"""`verify`, on small commands that print Megatron's lines."""

import json
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

from mindspeed_perf import cli
from mindspeed_perf.runtime import device
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.stacks.training_log import TrainingLog
from mindspeed_perf.verify import checkpoints, comparison, events, processes
from mindspeed_perf.verify.masking import Masker
from tests.support import launch

# `setup` may change any of the names above it. `run` counts from 0.
JOB = """
import os, pathlib, sys, types
on = os.environ["MINDSPEED_PERF"] == "1"
counter = pathlib.Path("runs")
run = len(counter.read_text()) if counter.exists() else 0
counter.write_text("x" * (run + 1))
load, applies, iterations, loss, step_ms, kind = True, True, range(1, 13), 2.0, 100.0, "cpu"
{setup}
if load:
    import mindspeed_perf.patch
    from mindspeed_perf.runtime import device
    from mindspeed_perf.runtime import session
    features = {{feature.name: feature for feature in session.current().features}}
    sys.modules["torch"] = types.SimpleNamespace(__version__="2.1.0")
    device.force_cpu()
    device.current().kind = kind
    if applies and features["timers"].active:
        features["timers"].set("applied", "hooked Timer")
for i in iterations:
    elapsed_ms = step_ms * (9 if i < 3 else 1)
    print(f" iteration {{i:8d}}/      12 | elapsed time per iteration (ms): {{elapsed_ms:.1f}} |"
          f" learning rate: 1.0E-02 | lm loss: {{loss / i:.6E}} | loss scale: 1.0 | grad norm: 0.100 |")
{ending}
"""


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(launch.ROOT))

    def verify(setup="", ending="", options=(), flags=()):
        Path("job.py").write_text(JOB.format(setup=setup, ending=ending))
        status = cli.main(["verify", *options, "--", sys.executable, "job.py", *flags])
        return status, *capsys.readouterr()

    return verify


def log_of(*lines):
    log = TrainingLog()
    for line in lines:
        log.read(line)
    return log


@pytest.mark.slow
def test_a_faithful_job_passes_with_a_report_fit_to_paste(verify, monkeypatch):
    monkeypatch.setenv("MINDSPEED_PERF_CLEAN", "off")
    monkeypatch.setenv("UNRELATED", "private-matter")
    status, out, err = verify(
        "step_ms = [100, 103, 102][run]", flags=["--api-key", "hunter22", "--save", "a b"]
    )
    assert status == 0 and out.endswith("Result: passed\n")
    for expected in (
        "identical: 12 compared, to the 7 digits",
        "on / off 1.020x (1.010 to 1.030",
        "timers        rank 0  applied: hooked Timer",
        "memory        rank 0  skipped: MINDSPEED_PERF_CLEAN=off",
        "no events to check",
        "torch 2.1.0",
        "--api-key '***' --save 'a b'",
    ):
        assert expected in out
    assert "hunter22" not in out + err and "private-matter" not in out and "--log-interval" not in out
    assert err.startswith("verify: warning: the command has --save") and "run 3 of 3, package off" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup, status, runs, expected",
    [
        ("iterations = [1]; loss += 0.1 * on", 1, 3, "is 2.000000E+00 off, 2.100000E+00 on"),
        ("loss += 1e-6 * on", 1, 6, "differ: 12 compared"),
        ("iterations = range(1, 13 - on)", 1, 3, "iteration 12 is 1.666667E-01 off, missing on"),
        ("loss = float('nan') if on else loss", 1, 3, "NAN on"),
        ("loss = [2.0, 2.001, 2.002][run]", 0, 3, "off differ by up to 1.0e-03"),
        ("loss = [2.0, 2.003, 2.001, 2.004][run]", 0, 4, "match within the job's own noise"),
        ("loss = 2.1 if on else 2 + run / 1000", 1, 6, "Result: mismatch"),
        ("iterations = [10]", 0, 3, "Pass --log-interval 1"),
    ],
)
def test_a_mismatch_is_a_difference_beyond_the_jobs_noise(verify, setup, status, runs, expected):
    actual, out, _ = verify(setup)
    assert (actual, len(Path("runs").read_text())) == (status, runs) and expected in out


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup, ending, expected",
    [
        ("iterations = []", "", "No losses were found"),
        ("loss = float('nan')", "", "Every loss is zero, infinite or NaN"),
        ("", "sys.exit('no such data')", "failed with the package off (exit status 1)"),
        ("", "sys.exit(3 * on)", "failed with the package on (exit status 3)"),
        ("load = False", "", "never loaded the package"),
        ("applies = False", "", "applied no patch"),
        ("os.environ['MINDSPEED_PERF'] = '0'", "", "skipped: MINDSPEED_PERF=0"),
        ("os.environ['MINDSPEED_PERF'] = '1'", "", "on in a run that had it off"),
        ("", "os._exit(0)", "No process reported its patches"),
        ("iterations = range(1 + run, 13)", "", "drop --save"),
        ("", "on and features['memory'].fail(KeyError(1))", "and so not verified: memory"),
    ],
)
def test_it_never_passes_without_evidence(verify, setup, ending, expected):
    status, out, _ = verify(setup, ending)
    assert status == 2 and expected in out and "Result: not verified" in out


@pytest.mark.slow
def test_json_names_the_logs_and_a_scripts_own_run_directory_is_overruled(verify):
    setup = "os.environ.update(MINDSPEED_PERF_DIR='mine', WORLD_SIZE='2')"
    _, out, _ = verify(setup, "print(os.environ['MINDSPEED_PERF_DIR'])", ["--json", "--rounds", "2"])
    result = json.loads(out)
    assert [run["package"] for run in result["runs"]] == ["off", "on", "off", "on", "off"]
    log = Path(result["runs"][1]["log"])
    assert log.read_text().splitlines()[-1] == str(log.with_name("recording"))
    assert "Only 1 of 2 ranks" in result["notes"][0]


RELEASED_JSON_KEYS = {
    "": "command verdict problems notes versions device settings runs losses step_time events patches "
    "log_tail warnings",
    "versions": "mindspeed_perf Python torch",
    "device": "kind name",
    "runs.0": "package exit_status log",
    "losses": "match compared digits off_difference on_difference worst",
    "losses.worst": "loss off on",
    "step_time": "ratio least_ratio most_ratio off_ms on_ms lines",
    "events": "device spans",
    "events.spans.0": "wall_ms ratio least_ratio most_ratio raw_ratio fixed_ms",
    "patches.0.timers": "state reason counters",
}


def fake_event_check(monkeypatch, program):
    """Puts `program` in the place of the child that measures."""
    run = processes.run
    monkeypatch.setattr(
        processes,
        "run",
        lambda words, *rest: run([words[0], "-c", program] if events.__name__ in words else words, *rest),
    )


def printing_events(ratio):
    row = dict.fromkeys(RELEASED_JSON_KEYS["events.spans.0"].split(), ratio)
    return f"print('event-check', {json.dumps({'device': 'Some GPU', 'spans': [row]})!r})"


@pytest.mark.slow
def test_the_released_json_keys_stay(verify, monkeypatch):
    fake_event_check(monkeypatch, printing_events(1.0))
    result = json.loads(verify("kind = 'cuda'; loss += on", options=["--json"])[1])
    for path, keys in RELEASED_JSON_KEYS.items():
        value = result
        for key in filter(None, path.split(".")):
            value = value[int(key) if isinstance(value, list) else key]
        assert set(value) >= set(keys.split()), path
    assert result["verdict"] == "mismatch"

    fake_event_check(monkeypatch, "raise OSError('no driver')")
    result = json.loads(verify("kind = 'cuda'", options=["--json"])[1])
    assert result["verdict"] == "passed" and "no driver" in result["events"]["error"]

    result = json.loads(verify("sys.exit('no data')", options=["--json"])[1])
    assert set(result) >= set(RELEASED_JSON_KEYS[""].split())
    assert (result["verdict"], result["log_tail"]) == ("not verified", ["no data"])
    assert [result[key] for key in ("losses", "step_time", "events", "device")] == [None] * 4


@pytest.mark.slow
@pytest.mark.parametrize("ratio, status", [(1.002, 0), (0.8, 1)])
def test_event_timers_far_off_the_wall_clock_are_a_mismatch(verify, monkeypatch, ratio, status):
    fake_event_check(monkeypatch, printing_events(ratio))
    actual, out, _ = verify("kind = 'cuda'")
    assert actual == status and f"events / wall {ratio:.4f}" in out


@pytest.mark.slow
def test_the_event_check_runs_in_a_child(tmp_path):
    env = launch.environment(env={"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""})
    assert events.measure_in_child(env, tmp_path / "log") == events.NO_EVENTS


def test_the_event_check_sees_a_device_clock_that_runs_fast(make_sim):
    sim = make_sim(drift_ppm=30_000)
    rows = events.measure(lambda: sim.launch(0.3))
    assert [row.ratio for row in rows] == pytest.approx([1.03] * 3, rel=1e-3)


def test_the_event_check_does_not_compare_the_host_clock_with_itself(sim):
    refusing = mock.patch.object(
        device.current().api, "Event", side_effect=RuntimeError("207007: no events left")
    )
    with refusing, pytest.raises(RuntimeError, match=r"host clock.*no events left"):
        events.measure(lambda: sim.launch(0.3))


@pytest.mark.parametrize(
    "words, expected",
    [
        ([], "name the launch command"),
        (["--", "A=1", "x"], "env NAME=VALUE"),
        (["--", "HF_TOKEN=sesame", "x"], "cannot start 'HF_TOKEN=***'"),
        (["--rounds=0", "x"], "1 or more"),
    ],
)
def test_a_bad_command_line_names_the_fix(verify, capsys, words, expected):
    assert cli.main(["verify", *words]) == 2 and expected in capsys.readouterr().err


def test_every_loss_in_a_log_is_read():
    log = log_of(
        "[default1]: [2025-01-01 10:00:00] iteration        2/      10 | consumed samples:   16 | "
        "elapsed time per iteration (ms): 31.5 | lm loss: 5.1234567890 | "
        "load_balancing_loss: 1.000000E+00 | loss scale: 1.0 |",
        " validation loss at iteration 10 on test set | "
        "lm loss value: 4.000000E+00 | lm loss PPL: 5.4E+01 | ",
        "saving checkpoint at iteration      10 to ckpt",
    )
    assert log.losses == {
        "lm loss at iteration 2": "5.1234567890",
        "load_balancing_loss at iteration 2": "1.000000E+00",
        "validation lm loss value at iteration 10 on test set": "4.000000E+00",
    }
    assert (log.step_ms, log.digits) == ([31.5], 7)


def test_a_second_training_in_one_command_does_not_hide_the_first():
    off, on = (
        log_of(f"iteration 1/ 1 | lm loss: {first} |", "iteration 1/ 1 | lm loss: 1.0 |") for first in (2, 3)
    )
    assert not comparison.losses([off, off], [on]).match


def test_checkpoint_flags_are_found_in_scripts_and_what_they_source():
    Path("jobs").mkdir()
    Path("jobs/go").write_text(
        'source "$(dirname "$0")/common.sh"\n# --load old\ntrain --save-interval 9 $ARGS\n'
    )
    Path("jobs/common.sh").write_text('. jobs/common.sh\nARGS="--save=$DIR --no-load-optim"\n')
    Path("train.py").write_text("parser.add_argument('--load')")
    assert [text.partition(":")[0] for text in checkpoints.warnings(["bash", "jobs/go"])] == [
        "jobs/common.sh has --save"
    ]
    assert "--load" in checkpoints.warnings(["sh", "-c", "python train.py --load x"])[0]
    assert checkpoints.warnings(["python", "train.py", "--save-interval", "5"]) == []


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-token", "open sesame"],
        ["--wandb_api_key=sesame"],
        ["env", "AWS_SECRET_ACCESS_KEY=sesame", "x"],
        ["bash", "-c", "HF_TOKEN=sesame train --password 'sesame two'"],
        ["--data", "s3://me:sesame@bucket/x"],
        ["hf_sesamesesamesesame"],
    ],
)
def test_secrets_are_masked_in_the_command_and_in_its_log(words):
    masker = Masker(words)
    assert "sesame" not in " ".join(masker.command) + masker.text(f"bad arguments: {words}")


def test_masking_leaves_ordinary_flags_readable():
    words = ["--tokenizer-type", "Null", "--max-tokens", "9", "--use-token", "--seed", "1"]
    masker = Masker(words)
    assert masker.command == words and masker.text("  api_key ...... abc") == "  api_key ...... ***"


# As under torchrun, the worker has a session of its own.
SPAWNER = """
import pathlib, signal, subprocess, sys, time
{setup}
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
pathlib.Path("worker").write_text(str(worker.pid))
print("started", flush=True)
time.sleep(120)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_child_behind(tmp_path, number):
    # A test run that was started in the background inherits an ignored SIGINT.
    entry = (
        "import signal, sys; signal.signal(2, signal.default_int_handler); from mindspeed_perf import cli; "
    )
    words = [
        "-c",
        entry + "sys.exit(cli.main())",
        "verify",
        "--",
        sys.executable,
        "-c",
        SPAWNER.format(setup=""),
    ]
    with launch.start_python(words, env={"TMPDIR": tmp_path}, cwd=tmp_path, timeout=60) as running:
        while not any("started" in log.read_text() for log in tmp_path.glob("*/1-off/output.log")):
            assert not running._has_ended(), running.output
        children = psutil.Process(running.process.pid).children(recursive=True)
        running.process.send_signal(number)
        result = running.wait()
        assert len(children) == 2 and all(has_ended(child.pid) for child in children)
    assert result.returncode == 128 + number and "Traceback" not in result.output


@pytest.mark.slow
def test_children_that_ignore_sigterm_are_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_S", 0.5)
    words = [sys.executable, "-c", SPAWNER.format(setup="signal.signal(signal.SIGTERM, signal.SIG_IGN)")]

    def give_up(line):
        raise UserError(line)

    with pytest.raises(UserError, match="started"):
        processes.run(words, launch.environment(), tmp_path / "log", give_up, timeout_s=60)
    assert has_ended(int(Path("worker").read_text()))


@pytest.mark.slow
def test_without_psutil_the_commands_group_is_still_ended(tmp_path):
    program = (
        "import os, pathlib, sys; sys.modules['psutil'] = None\n"
        "import mindspeed_perf.cli.verify\n"
        "from mindspeed_perf.verify import processes\n"
        "processes.run(['sh', '-c', 'echo $$; exec sleep 120'], os.environ, pathlib.Path('log'), sys.exit)"
    )
    with launch.start_python(["-c", program], cwd=tmp_path, timeout=60) as running:
        assert has_ended(int(running.wait().output))
