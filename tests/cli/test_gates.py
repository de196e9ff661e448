"""`report --check`, `compare --fail-above`, and what `compare` says around the gate."""

import json
import os
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from mindspeed_perf.cli import main
from tests.support.run_edits import edit_lines
from tests.support.synthetic_job import DataWait, HostWork, Job, SlowCompute, When, restarted, write_run

pytestmark = pytest.mark.slow

JOB = Job(stages=2, microbatches=4, steps=23)
OTHER = JOB.but(seed=1)
DEGRADED = OTHER.but(fault=DataWait(ranks=(0,)))


def slower(percent):
    return OTHER.but(fault=SlowCompute(1 / (1 - percent / 100)))


@pytest.fixture
def gate(capsys):
    write_run("a", JOB)

    def run(limit=5, *words, runs=("a", "b")):
        status = main(["compare", *runs, "--fail-above", str(limit), "--json", *words])
        printed = json.loads(capsys.readouterr().out)
        assert printed["gate"]["result"] == {0: "passed", 3: "failed", 5: "inconclusive"}[status]
        return status, printed

    return run


def change_steps(folder, **changes):
    def change(line):
        line.update({name: line[name] and change(line[name]) for name, change in changes.items()})

    edit_lines(Path(folder), "step", change)


@pytest.mark.parametrize(
    ("job", "status"), [(JOB, 0), (DEGRADED, 3), (JOB.but(state="failed"), 4), (JOB.but(steps=3), 5)]
)
def test_check_turns_the_verdict_into_the_status(job, status, capsys):
    write_run("run", job)
    assert main(["report", "run", "--json"]) == 0
    unchecked = json.loads(capsys.readouterr().out)
    assert main(["report", "run", "--check", "--json", "--html", "page.html"]) == status
    assert json.loads(capsys.readouterr().out)["verdict"] == unchecked["verdict"]
    assert Path("page.html").stat().st_size


@pytest.mark.parametrize(
    "words",
    [
        "report b --check --html page.html",
        "report b --check --json",
        "compare a b --fail-above 5",
        "compare a b --fail-above 5 --markdown",
    ],
)
def test_a_closed_pipe_does_not_change_the_answer(words, monkeypatch):
    write_run("a", JOB)
    write_run("b", DEGRADED)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert main(words.split()) == 3
    assert Path("page.html").exists() == ("--html" in words)


@pytest.mark.parametrize(
    ("job", "limit", "status", "said"),
    [
        (OTHER, 5, 0, "the limit is 5%"),
        (JOB, 0, 0, "two launches of one job can differ"),
        (slower(-20), "2.5%", 0, "No throughput is lost"),
        (slower(29), 5, 3, "above the limit of 5%"),
        (slower(8), 10, 0, "at most"),
        (slower(2.7), 0, 5, ""),
        (slower(29).but(steps=8), 5, 5, "too few steps"),
        (OTHER.but(fault=HostWork(600, when=When(5, every=5))), 5, 3, "beyond noise"),
        (OTHER.but(fault=SlowCompute(1.8, When(14))), 5, 3, "beyond noise"),
        (OTHER.but(fault=HostWork(1200, when=When(8, every=12))), 5, 5, "neither shown nor excluded"),
        (OTHER.but(fault=SlowCompute(3, When(10, 12))), 5, 5, "neither shown nor excluded"),
        (OTHER.but(wander=0.2), 5, 5, "neither shown nor excluded"),
        (OTHER.but(state="failed"), 5, 5, "stalled, stopped or failed"),
        (slower(29).but(state="failed"), 5, 3, "above the limit"),
    ],
)
def test_the_gate_passes_only_with_evidence(gate, job, limit, status, said):
    write_run("b", job)
    found, printed = gate(limit)
    assert found == status and said in printed["gate"]["sentence"]


def test_a_crash_counts_only_in_b_and_within_its_window(gate):
    write_run("b", OTHER.but(state="failed"))
    status, printed = gate(5, "--steps-b", ":20")
    assert status == 0 and any(note.startswith("B: The job failed in step") for note in printed["notes"])
    assert gate(runs=("b", "a"))[0] == 0


def test_steps_of_an_earlier_launch_do_not_pass_for_a_launch_that_has_none(gate):
    write_run("b", OTHER)
    write_run("b", restarted(OTHER))
    edit_lines(Path("b"), "step", lambda line: line["step"] <= OTHER.last_step)
    status, printed = gate()
    assert status == 5 and "latest launch" in printed["gate"]["sentence"]
    edit_lines(Path("b"), "step", lambda line: False)
    assert gate()[0] == 5


def test_one_run_before_and_after_a_step(gate):
    write_run("run", JOB.but(steps=50, fault=SlowCompute(1.3, When(26))))
    runs = ("run", "run")
    status, printed = gate(5, "--steps-a", ":25", "--steps-b", "26:", runs=runs)
    assert (status, printed["notes"]) == (3, [])
    status, printed = gate(5, "--steps", "30:", "--steps-b", "10:25", runs=runs)
    windows = [
        (run["analysed_steps"]["first"], run["analysed_steps"]["last"]) for run in printed["runs"].values()
    ]
    assert (status, windows) == (0, [(30, 50), (10, 25)])
    assert "both hold steps 26 to 50" in gate(5, "--steps-b", "26:", runs=runs)[1]["notes"][0]


def test_longer_steps_with_a_larger_batch_are_a_gain_in_every_table(gate, capsys):
    write_run("b", OTHER.but(microbatches=8))
    status, printed = gate()
    assert status == 0 and "higher than A's" in printed["sentence"]
    assert "holds 100.0% more tokens" in printed["sentence"]
    assert main(["compare", "a", "b"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == printed["sentence"]
    total = next(line for line in lines if line.split()[:1] == ["Total"])
    expected = 1 / (1 + printed["tokens_per_second"]["change_fraction"]) - 1
    assert expected < 0 and total.split()[-1] == f"{expected:+.1%}"
    assert gate(runs=("b", "a"))[0] == 3


def test_twice_the_devices_are_named_with_the_throughput_of_each(gate):
    write_run("b", slower(20).but(dp=2))
    status, printed = gate()
    per_device = (1 + printed["tokens_per_second"]["change_fraction"]) / 2 - 1
    assert status == 0
    assert f"from 2 to 4, and the throughput per device is {-per_device:.1%} lower" in printed["sentence"]


@pytest.mark.parametrize(("length", "status"), [(8192, 0), (4096, 5)], ids=["longer samples", "more padding"])
def test_fewer_samples_with_as_many_tokens(gate, length, status):
    write_run("b", OTHER.but(arguments={"seq_length": length}))
    change_steps("b", batch_size=lambda samples: samples // 2)
    found, printed = gate()
    assert found == status and "the samples differ in length" in printed["sentence"]


def test_samples_stand_in_for_tokens_only_at_the_same_length(gate):
    write_run("b", OTHER)
    change_steps("b", tokens=lambda _: None)
    status, printed = gate()
    assert status == 0 and "samples/s" in printed["sentence"]
    edit_lines(Path("b"), "run", lambda line: line["arguments"].update(seq_length=1024))
    assert gate()[0] == 5


def test_step_time_alone_decides_nothing(gate):
    write_run("b", slower(-20))
    change_steps("b", tokens=lambda _: None, batch_size=lambda _: None)
    status, printed = gate()
    assert status == 5 and "cannot be compared" in printed["sentence"] and "less time" in printed["sentence"]


def test_step_time_and_throughput_agree_about_the_noise(gate):
    write_run("b", OTHER.but(fault=SlowCompute(1.8, When(14))))
    printed = gate()[1]
    assert printed["step_ms"]["exceeds_noise"]
    for figure in (printed["step_ms"], printed["samples_per_second"], printed["tokens_per_second"]):
        assert figure["exceeds_noise"] == printed["tokens_per_second"]["exceeds_noise"]
        assert figure["exceeds_noise"] == (abs(figure["difference"]) > figure["noise"])


def test_the_parts_add_up_to_the_step_of_the_latest_configuration(gate):
    write_run("b", OTHER)
    write_run("b", restarted(OTHER, fault=DEGRADED.fault, arguments={"num_workers": 0}))
    printed = gate()[1]
    parts, step_ms = printed["step_parts_ms"], printed["step_ms"]
    for key in ("a", "b", "difference"):
        assert sum(part[key] or 0 for part in parts.values()) == pytest.approx(step_ms[key], abs=1e-3)
    assert parts["data_wait"]["difference"] == pytest.approx(step_ms["difference"], rel=0.1)
    assert printed["time_fractions"]["restarts"]["difference"] > 0.5


def test_a_part_that_one_run_measured_is_no_change(gate):
    job = JOB.but(tp=2, collective_ms=0.5, detail_every=5)
    for name in "bc":
        write_run(name, job)
    for path in Path("c").glob("*/*.detail*"):
        path.unlink()
    assert gate(runs=("b", "b"))[1]["step_parts_ms"]["communication_tp"]["a"] > 10
    parts = gate(runs=("b", "c"))[1]["step_parts_ms"]
    assert parts["communication_tp"] == {"a": None, "b": None, "difference": None}
    assert abs(parts["compute"]["difference"]) < 0.02 * parts["compute"]["a"]


def test_markdown_keeps_the_users_text_as_text(capsys):
    texts = ["a|b", "a\\|b", "`x` ``", "<img src=x> @team #1 **b** [l](http://x)", "one\n# two", " x ", "\\"]
    write_run("a", JOB)
    write_run("*b*|`", DEGRADED.but(arguments={f"<{index}>": text for index, text in enumerate(texts)}))
    assert main(["compare", "a", "*b*|`", "--markdown", "--fail-above", "5"]) == 3
    blocks = MarkdownIt().enable("table").parse(capsys.readouterr().out)
    inline = [child for block in blocks for child in block.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    code = {child.content for child in inline if child.type == "code_inline"}
    assert {"*b*|`", "<0>", *(text.replace("\n", "\\n") for text in texts)} <= code
    assert {"FAILED:", "Data wait", "Tokens/s"} <= {child.content for child in inline}


@pytest.mark.parametrize("limit", ["-1", "100", "nan", "five", ""])
def test_a_limit_that_could_never_work_is_refused(limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b", f"--fail-above={limit}"])
    assert "is not a percentage" in capsys.readouterr().err
