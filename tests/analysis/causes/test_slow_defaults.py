"""A launch's own flags are blamed only for time that the run shows and that they can explain."""

import pytest

from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks import slow_defaults
from mindspeed_perf.stacks.launch_options import LaunchOptions
from tests.support.run_edits import edit_lines, edit_spans
from tests.support.runs import report_json
from tests.support.synthetic_job import DataWait, HostWork, Job, When, step_times_ms, true_cost, write_run

NO_MASK = ["--no-create-attention-mask-in-dataloader"]
MASK = {"create_attention_mask_in_dataloader": True, "seq_length": 8192, "micro_batch_size": 2}
JOB = Job(stages=2, dp=2, microbatches=4, steps=24, arguments=MASK)


def faults(folder):
    return [finding for finding in report_json(folder)["findings"] if finding["cause"] != "bubble"]


def only_fault(folder, job):
    write_run(folder, job)
    (finding,) = faults(folder)
    return finding


def options(versions=None, **arguments):
    return LaunchOptions(arguments, (), versions or {}, 1, 1)


def test_a_wait_for_the_loader_that_the_mask_can_explain(tmp_path):
    job = JOB.but(fault=DataWait(None, 20))
    finding = only_fault(tmp_path, job)
    assert (finding["cause"], finding["flags"]) == ("data_wait", NO_MASK)
    assert finding["figures"]["mask_bytes"] == 2**27 and "128.0 MiB" in finding["evidence"]
    assert finding["gain_fraction"] == pytest.approx(true_cost(job), abs=0.02)
    assert "forward_step" in finding["advice"]


@pytest.mark.parametrize(
    "job",
    [
        JOB.but(fault=DataWait(None, 20), arguments={**MASK, "seq_length": 512}),
        JOB.but(fault=DataWait((1,), 20)),
        JOB.but(fault=DataWait(None, 20, When(12))),
    ],
    ids=["small mask", "one replica", "began later"],
)
def test_a_wait_that_the_mask_cannot_explain(tmp_path, job):
    finding = only_fault(tmp_path, job)
    assert (finding["cause"], finding["flags"]) == ("data_wait", None)
    assert "mask" not in finding["evidence"] + finding["advice"]


def test_flags_that_cost_nothing_are_not_named(tmp_path):
    slow = {"log_params_norm": True, "log_interval": 1, "empty_unused_memory_level": 2}
    write_run(tmp_path, JOB.but(batch_ms=0.3, arguments={**MASK, **slow}))
    assert faults(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"stages": 1, "tp": 2}, {"stages": 4, "dp": 1}, {"chunks": 2}], ids=["tp", "pp", "interleaved"]
)
def test_copying_the_mask_is_counted_once(tmp_path, layout):
    job = JOB.but(batch_ms=15, **layout)
    finding = only_fault(tmp_path, job)
    assert (finding["cause"], finding["flags"]) == ("batch_preparation", NO_MASK)
    ends = [rank for rank in range(job.world_size) if job.place_of(rank)[0] in (0, job.stages - 1)]
    assert finding["ranks"] == ends
    gain = 1 - step_times_ms(job.but(batch_ms=0)).sum() / step_times_ms(job).sum()
    assert finding["gain_fraction"] == pytest.approx(gain, abs=0.01)


def test_preparation_that_a_small_mask_cannot_explain(tmp_path):
    write_run(tmp_path, JOB.but(stages=1, batch_ms=15, arguments={**MASK, "seq_length": 1024}))
    assert faults(tmp_path) == []


def test_a_broadcast_between_cpus_may_be_slower(tmp_path):
    job = JOB.but(stages=1, batch_ms=15, arguments={**MASK, "seq_length": 1024}, device={"kind": "cpu"})
    assert only_fault(tmp_path, job)["cause"] == "batch_preparation"


def test_a_host_that_waits_for_the_devices_backlog_in_batch_generator(tmp_path):
    def run_ahead(spans):
        spans["host_start_ms"] -= 30
        spans["host_ms"][(spans["kind"] == SpanKind.BATCH) | (spans["kind"] == SpanKind.FORWARD)] += 30

    write_run(tmp_path, JOB.but(stages=1))
    edit_spans(tmp_path, run_ahead)
    assert faults(tmp_path) == []


@pytest.mark.parametrize(
    "launch",
    [
        options(**{**MASK, "create_attention_mask_in_dataloader": False}),
        options(**MASK, reset_attention_mask=True),
        options(**MASK, use_legacy_models=True),
        options(**MASK, use_mcore_models=False),
        options(**MASK, decoder_seq_length=128),
        options({"mindspeed_llm": "2.3.0"}, **MASK),
        options(seq_length=8192, micro_batch_size=2),
    ],
)
def test_a_mask_that_is_absent_or_needed(launch):
    assert slow_defaults.needless_mask(options(**MASK)) is not None
    assert slow_defaults.needless_mask(launch) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "arguments", "added", "removed"),
    [
        (HostWork(100), {"log_params_norm": True, "log_interval": 100}, None, ["--log-params-norm"]),
        (HostWork(400, when=When(4, every=4)), {"log_interval": 4}, ["--log-interval", "40"], None),
        (HostWork(400, when=When(3, every=4)), {"log_interval": 4}, None, None),
        (HostWork(2000), {"log_params_norm": True, "log_interval": 1}, None, None),
        (HostWork(100, (1,)), {"log_params_norm": True}, None, None),
        (HostWork(100, timer="upload"), {"log_params_norm": True}, None, None),
        (HostWork(100), {"empty_unused_memory_level": 1}, None, None),
    ],
    ids=["norm", "logging", "other steps", "too long", "one rank", "user's timer", "other place"],
)
def test_work_between_steps(tmp_path, work, arguments, added, removed):
    finding = only_fault(tmp_path, JOB.but(fault=work, arguments=arguments))
    assert (finding["cause"], finding["flags"], finding["remove_flags"]) == ("host_work", added, removed)


def test_work_inside_train_step(tmp_path):
    write_run(tmp_path, JOB.but(fault=HostWork(100), arguments={"empty_unused_memory_level": 1}))
    edit_lines(tmp_path, "step", lambda line: line.update(train_ms=line["step_ms"]))
    (finding,) = faults(tmp_path)
    assert finding["flags"] == ["--empty-unused-memory-level", "0"] and "out of memory" in finding["advice"]


def test_a_protection_is_named_but_left_to_the_user(tmp_path):
    arguments = {"exit_signal_handler": True, "exit_duration_in_mins": 240}
    finding = only_fault(tmp_path, JOB.but(stages=1, forward_ms=10, fault=HostWork(15), arguments=arguments))
    assert finding["flags"] is None and finding["remove_flags"] is None
    assert "--exit-signal-handler" in finding["advice"] and "does not save" in finding["advice"]


def test_the_interval_for_memory_stays_a_multiple_of_that_for_the_log():
    settings = slow_defaults.settings_with_period(options(log_interval=2, log_memory_interval=50), 2)
    assert slow_defaults.flags_of(settings).add == ("--log-interval", "20", "--log-memory-interval", "60")


def test_timers_without_barriers_cost_nothing():
    assert slow_defaults.settings_in_every_step(options(timing_log_level=2), False, 20)
    without = options(timing_log_level=2, barrier_with_L1_time=False)
    assert not slow_defaults.settings_in_every_step(without, False, 20)
