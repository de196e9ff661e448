"""How the page shows the verdict, the findings and what lies behind them, in Chromium."""

import pytest

from tests.support.browser import labels, tooltips
from tests.support.synthetic_job import (
    DataWait,
    ExpertImbalance,
    Job,
    MemoryLeak,
    SlowHost,
    SlowRank,
    When,
    restarted,
    write_run,
)

pytestmark = pytest.mark.slow

JOB = Job(stages=2, dp=2, microbatches=4, steps=40, ranks_per_host=2)


@pytest.mark.parametrize(
    ("job", "word"),
    [(JOB, "HEALTHY"), (JOB.but(fault=SlowRank(1)), "DEGRADED"), (JOB.but(steps=2), "INCONCLUSIVE")],
    ids=["healthy", "degraded", "inconclusive"],
)
def test_the_verdict_leads_the_page_and_the_terminal_in_words(tmp_path, show, capsys, job, word):
    write_run(tmp_path / "run", job)
    page = show("run")
    sentence = page.inner_text("header + #verdict p")
    assert page.inner_text("#verdict strong") == word and page.title().startswith(word)
    assert capsys.readouterr().out.splitlines()[0] == f"{word}: {sentence}"
    assert page.evaluate("document.compatMode") == "CSS1Compat"


def test_a_restart_shows_what_it_gained_and_the_new_host_did_not_run_the_slow_steps(tmp_path, show):
    killed = JOB.but(steps=20, state="running", fault=SlowHost(1, 1.5))
    write_run(tmp_path / "run", killed)
    write_run(tmp_path / "run", restarted(killed, fault=None, host_names={1: "spare"}))
    page = show("run")
    assert "node-001 replaced by host spare" in page.inner_text("#changes")
    assert "Restart" in labels(page, "step_ms")
    said = tooltips(page, "heat", y=60)
    assert ["on spare" in text for text in said] == [False] * 17 + [True] * 17
    assert not any("\u25b2" in label for label in labels(page, "heat"))


def test_compute_is_broken_down_and_the_busy_layers_stand_out(tmp_path, show):
    fault = ExpertImbalance(1, 1.8, layers=(2, 15))
    write_run(tmp_path / "run", JOB.but(dp=4, ep=4, layers=16, steps=6, detail_every=5, fault=fault))
    page = show("run")
    assert page.locator("#compute li").all_inner_texts()[:2] == ["Attention", "MoE"]
    rows = [row.split() for row in page.locator("#experts tr").all_inner_texts()[1:]]
    assert len(rows) == 12 and "other layers (4)" in page.inner_text("#experts")
    assert [layer for layer, _, load in rows if float(load) > 1.7] == ["2", "15"]


def test_onsets_and_ends_are_marked_and_an_ended_fault_stands_apart(tmp_path, show, capsys):
    faults = SlowRank(3, 1.6, when=When(61)), DataWait((0,), 60, When(16, 35))
    write_run(tmp_path / "run", JOB.but(steps=80, fault=faults))
    page = show("run")
    first, *_, last = page.locator("#findings h3").all_inner_texts()
    assert "rank 3" in first and "ended at step 35" in last
    assert page.locator("#findings h2").all_inner_texts() == ["Findings", "Faults that have ended"]
    assert page.locator("#findings h2 + .ended h3").all_inner_texts() == [last]
    assert f"Faults that have ended\n{last[:10]}" in capsys.readouterr().out

    said = {text.partition("\n")[0]: text for text in tooltips(page, "step_ms")}
    assert "from step 16 to 35" in said["Step 16"] and "rank 3, from step 61" in said["Step 80"]
    assert not any("from step" in said[f"Step {step}"] for step in (15, 36, 60))
    assert sum(label.endswith("(ended)") for label in labels(page, "step_ms")) == 1
    assert [label for label in labels(page, "timeline") if "\u25b2" in label] == ["\u25b2 Stage 1, rank 3"]
    _, step, reason = page.input_value("#timeline select").split(maxsplit=2)
    assert int(step) >= 61 and reason.startswith("(shows finding 1")


def test_a_leak_is_drawn_on_its_own_memory_and_rank(tmp_path, show):
    leaks = MemoryLeak(2**28, ranks=(3,)), MemoryLeak(2**27, "host", ranks=(0,))
    write_run(tmp_path / "run", JOB.but(steps=80, fault=leaks))
    page = show("run")
    assert page.inner_text("#device_gib h2").endswith("rank 3") and page.inner_text("#host_gib h2").endswith(
        "rank 0"
    )
    assert any("Device memory leak: rank 3 (full near step" in label for label in labels(page, "device_gib"))
    assert any("Host memory leak: rank 0" in label for label in labels(page, "host_gib"))
    assert not any("leak" in label for label in labels(page, "step_ms"))
    gibibytes = [float(text.splitlines()[1].split()[0]) for text in tooltips(page, "device_gib")]
    assert gibibytes[4] - gibibytes[0] == pytest.approx(1, abs=0.01)
