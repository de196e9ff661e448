"""`mindspeed-perf compare`."""

import json

import pytest

from mindspeed_perf.analysis.comparison import compare
from mindspeed_perf.analysis.noise import student_quantile
from mindspeed_perf.cli import main
from tests.support.run_edits import edit_lines
from tests.support.runs import load_run
from tests.support.synthetic_job import DataWait, Job, StageImbalance, write_run

JOB = Job(stages=2, microbatches=4, steps=23)


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main(["compare", "a", "b", *words]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in words else printed.out

    return run


def beyond_noise(comparison):
    places = {None: comparison, "all": comparison["all_stages"]}
    places.update({stage["stage"]: stage for stage in comparison["stages"]})
    return {
        (place, name)
        for place, figures in places.items()
        for name, figure in figures.items()
        if isinstance(figure, dict) and figure.get("exceeds_noise")
    }


def recorded(job, folder):
    write_run(folder, job)
    run = load_run([folder])
    return run, run.rows()


def alarms_between(one, other):
    comparison = compare(*one, *other)
    names = ("step_ms", "samples_per_second", "tokens_per_second")
    figures = {(None, name): getattr(comparison, name) for name in names}
    for stage in (comparison.all_stages, *comparison.stages):
        figures.update({(stage.stage, phase): figure for phase, figure in stage.phase_ms.items()})
    return {place for place, figure in figures.items() if figure.exceeds_noise}


@pytest.mark.slow
def test_a_heavier_stage_shows_in_its_compute_and_in_the_others_waiting(command):
    before_ms = write_run("a", JOB)[3:].mean()
    after_ms = write_run("b", JOB.but(seed=1, fault=StageImbalance(stage=1, factor=1.3)))[3:].mean()
    comparison = command("--json")
    step_ms = comparison["step_ms"]
    assert (step_ms["a"], step_ms["b"]) == pytest.approx((before_ms, after_ms), abs=0.01)
    assert comparison["samples_per_second"]["b"] == pytest.approx(8e3 / after_ms, rel=1e-4)
    assert comparison["tokens_per_second"]["a"] == pytest.approx(8e3 * 4096 / before_ms, rel=1e-4)
    assert comparison["stages"][1]["compute_ms"]["change_fraction"] == pytest.approx(0.3, abs=0.03)
    changed = beyond_noise(comparison)
    assert {(None, "step_ms"), (None, "tokens_per_second"), (1, "compute_ms")} <= changed
    assert (0, "communication_ms") in changed
    assert not {(0, "compute_ms"), (0, "data_ms"), (1, "data_ms")} & changed
    assert f"takes {after_ms / before_ms - 1:.1%} more time" in command()


@pytest.mark.slow
def test_a_fixed_loader_reads_as_a_gain(command):
    write_run("a", JOB.but(fault=DataWait(ranks=(0,))))
    write_run("b", JOB.but(seed=1))
    assert {name for name in beyond_noise(command("--json")) if name[1] == "data_ms"} == {
        (0, "data_ms"),
        ("all", "data_ms"),
    }
    assert "less time" in command()


@pytest.mark.slow
def test_healthy_twins_show_nothing(command):
    write_run("a", JOB)
    write_run("b", JOB.but(seed=1))
    comparison = command("--json")
    assert (beyond_noise(comparison), comparison["settings"], comparison["notes"]) == (set(), [], [])
    text = command()
    assert "no more than the noise" in text and "settings are the same" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "most"),
    [(JOB, 0), (JOB.but(steps=400), 1), (JOB.but(wander=0.05), 5), (JOB.but(wander=0.05, steps=200), 3)],
    ids=["short", "long", "short and wandering", "long and wandering"],
)
def test_twins_seldom_raise_an_alarm_though_their_steps_are_correlated(tmp_path, job, most):
    twins = [recorded(job.but(seed=seed), tmp_path / str(seed)) for seed in range(51)]
    alarms = map(alarms_between, twins, twins[1:])
    assert sum(map(bool, alarms)) <= most


def test_a_change_of_five_percent_is_seen(tmp_path):
    for seed in range(5):
        faster = JOB.but(seed=100 + seed, forward_ms=0.95 * JOB.forward_ms)
        runs = recorded(JOB.but(seed=seed), tmp_path / "a"), recorded(faster, tmp_path / "b")
        assert (None, "step_ms") in alarms_between(*runs)


@pytest.mark.slow
def test_changed_settings_are_listed_as_text(command):
    hostile = "[red]x[/red]\x1b[2J"
    write_run("a", JOB.but(arguments={"fp8": float("nan")}))
    changes = {
        "arguments": {"fp8": float("nan"), "num_workers": 8, "optimizer": hostile},
        "versions": {"torch": "2.8.0"},
        "settings": {"MINDSPEED_PERF_GC": "auto"},
        "device": {"name": "Other"},
    }
    write_run("b", JOB.but(tp=2, **changes))
    assert [tuple(change.values()) for change in command("--json")["settings"]] == [
        ("layout", "ranks", 2, 4),
        ("layout", "tp", 1, 2),
        ("device", "name", "Simulated", "Other"),
        ("versions", "torch", "2.7.1", "2.8.0"),
        ("arguments", "num_workers", 2, 8),
        ("arguments", "optimizer", None, hostile),
        ("arguments", "tensor_model_parallel_size", 1, 2),
        ("settings", "MINDSPEED_PERF_GC", None, "auto"),
    ]
    assert "[red]x[/red]\\x1b[2J" in command()


def as_format_1(folder):
    edit_lines(folder, "run", lambda line: line.update(format=1))


def changed_names(comparison):
    return [change["name"] for change in comparison["settings"]]


@pytest.mark.slow
def test_an_argument_that_format_1_did_not_record_has_not_changed(command, tmp_path):
    write_run("a", JOB)
    as_format_1(tmp_path / "a")
    write_run("b", JOB.but(arguments={"kv_channels": 64, "bias_gelu_fusion": False}))
    edit_lines(tmp_path / "b", "run", lambda line: line.update(commits={"megatron": "abc"}))
    comparison = command("--json")
    assert comparison["settings"] == []
    assert {"bias_gelu_fusion", "kv_channels"} <= set(comparison["arguments_not_compared"])
    text = command()
    assert "that both runs recorded are the same" in text and "The recorded settings" not in text
    assert "A: An older release" in text and "may differ in others" in text and "B: An older" not in text


def test_an_argument_that_format_1_found_unset_has_changed(command, tmp_path):
    write_run("a", JOB.but(arguments={"fp8": "hybrid", "num_workers": 8}))
    write_run("b", JOB.but(arguments={"fp8": None}))
    as_format_1(tmp_path / "b")
    assert changed_names(command("--json")) == ["fp8", "num_workers"]


def test_two_format_1_runs_are_not_called_the_same_job(command, tmp_path):
    for name in "ab":
        write_run(name, JOB)
        as_format_1(tmp_path / name)
    assert command().count("may differ in others") == 2


@pytest.mark.slow
def test_hundreds_of_new_arguments_are_all_listed_and_bury_no_change(command, tmp_path):
    added = {f"option_{number:03d}": number for number in range(300)}
    write_run("a", JOB.but(arguments={"kv_channels": 128}))
    write_run("b", JOB.but(arguments={"kv_channels": 64, **added}))
    edit_lines(tmp_path / "b", "run", lambda line: line.update(commits={"megatron": "abc"}))
    assert changed_names(command("--json")) == ["megatron", "kv_channels", *added]
    text = command()
    assert text.index("kv_channels") < text.index("300 arguments set only in B")
    assert all(f"{name}={value}" in text for name, value in added.items())
    assert len(text.splitlines()) < 100


@pytest.mark.slow
def test_other_pipelines_and_batches_are_compared_as_wholes(command):
    write_run("a", JOB)
    write_run("b", JOB.but(stages=4, microbatches=8, forward_ms=JOB.forward_ms / 2))
    comparison = command("--json")
    assert comparison["stages"] == []
    assert comparison["all_stages"]["compute_ms"]["exceeds_noise"] is False
    assert comparison["samples_per_second"]["change_fraction"] > 0.5
    text = command()
    assert "different numbers of stages" in text and "go by throughput" in text


def test_too_few_steps_give_figures_and_no_verdict(command):
    write_run("a", JOB)
    write_run("b", JOB.but(forward_ms=40))
    comparison = command("--steps", "5:9", "--json")
    assert comparison["runs"]["b"]["analysed_steps"]["count"] == 5
    assert comparison["step_ms"]["change_fraction"] > 0.8
    assert comparison["step_ms"]["exceeds_noise"] is None and not beyond_noise(comparison)
    assert "too few steps" in command("--steps", "5:9")


def test_a_run_without_steps_or_with_a_missing_rank_says_so(command, tmp_path):
    write_run("a", JOB)
    write_run("b", JOB)
    next(tmp_path.glob("a/rank-00001/*.jsonl")).unlink()
    for path in tmp_path.glob("b/*/*.jsonl"):
        path.write_text(path.read_text().splitlines()[0])
    assert command("--json")["step_ms"]["b"] is None
    text = command()
    assert "A: No records from rank 1" in text and "B: No step has finished" in text


def test_an_error_names_the_run(command):
    write_run("a", JOB)
    assert "B: b is not a run directory" in command(status=2)
    write_run("b", JOB.but(steps=5))
    assert "B: no step lies in that window" in command("--steps", "10:", status=2)


@pytest.mark.parametrize(
    ("probability", "freedom", "tabled"), [(0.975, 4, 2.776), (0.995, 18, 2.878), (0.9995, 8, 5.041)]
)
def test_student_quantiles_agree_with_the_tables(probability, freedom, tabled):
    assert student_quantile(probability, freedom) == pytest.approx(tabled, abs=1e-3)
