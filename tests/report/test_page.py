"""The HTML page: what it holds, and how it behaves in Chromium."""

import errno
import os
import re
import shutil

import numpy as np
import pytest

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.cli import main
from mindspeed_perf.report import page as page_module
from mindspeed_perf.report.page.heat_map import heat_map
from mindspeed_perf.report.page.history import history
from mindspeed_perf.report.page.timeline import _chosen_steps
from tests.support import browser
from tests.support.browser import tooltips
from tests.support.run_edits import edit_lines, rename_everything
from tests.support.runs import load_run
from tests.support.synthetic_job import Job, SlowRank, write_run

HOSTILE = "</script><img src=x onerror=alert(1)>\"'<!--{{7*7}}"
SMALL = Job(stages=2, chunks=2, microbatches=4, steps=12, overlap_p2p=True)
COLOURS = """(canvas) => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size"""


@pytest.fixture
def run(tmp_path):
    write_run(tmp_path / "run", SMALL)
    return tmp_path / "run"


def view_ms(page):
    start, end = map(float, re.findall(r"[\d.]+", page.inner_text("#timeline output").replace(",", "")))
    return start, end - start


@pytest.mark.slow
def test_every_chart_is_drawn_and_explains_itself(run, show):
    page = show(run)
    for section in ("timeline", "step_ms", "loss", "device_gib", "heat"):
        assert page.locator(f"#{section} canvas").evaluate(COLOURS) > 10
    assert "in theory" in page.inner_text("#figures")
    assert "44.0 GiB" in page.inner_text("#memory")
    assert len(tooltips(page, "step_ms")) == len(tooltips(page, "heat")) == 9
    assert "Step 10\n6.5\nA click or Enter opens its timeline" in tooltips(page, "loss")
    spans = tooltips(page, "timeline")
    assert any(text.startswith("forward-compute") and "microbatch 3, chunk 1" in text for text in spans)
    page.click("#zoom-in", click_count=2)
    assert any("rank 1\nlaunch only" in text for text in tooltips(page, "timeline"))


@pytest.mark.slow
def test_the_timeline_zooms_pans_and_changes_step(run, show):
    page = show(run)
    canvas = page.locator("#timeline canvas")

    def picture():
        page.mouse.move(0, 0)
        return canvas.evaluate("(canvas) => canvas.toDataURL()")

    whole, (_, whole_ms) = picture(), view_ms(page)
    canvas.hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    page.keyboard.up("Control")
    page.locator("#timeline output").filter(has_not_text=re.compile("^0 to")).wait_for()
    start_ms, length_ms = view_ms(page)
    assert length_ms < whole_ms / 2 and picture() != whole
    canvas.drag_to(canvas, source_position={"x": 600, "y": 20}, target_position={"x": 400, "y": 20})
    assert view_ms(page)[0] > start_ms and view_ms(page)[1] == pytest.approx(length_ms, abs=0.2)
    page.click("#zoom-reset")
    assert view_ms(page) == (0, whole_ms) and picture() == whole
    page.select_option("#timeline select", index=1)
    assert view_ms(page)[1] > whole_ms and picture() != whole


@pytest.mark.slow
def test_every_chart_can_be_read_and_the_timeline_moved_by_keyboard(run, show):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.inner_text("#tooltip")

    page = show(run)
    page.focus("#zoom-reset")
    first, second = press("Tab", "ArrowRight"), press("ArrowRight")
    assert first != second and "rank 0" in second and "rank 1" in press("ArrowDown").splitlines()[-1]
    whole_ms = view_ms(page)[1]
    press("+", "Shift+ArrowRight")
    assert view_ms(page)[0] > 0 and view_ms(page)[1] == pytest.approx(whole_ms / 2, abs=0.2)
    page.focus("#timeline select")
    assert press("Shift+Tab", "ArrowRight", "ArrowRight").startswith("Step 5\n")
    press("Enter")
    assert page.input_value("#timeline select").startswith("Step 5")
    page.focus("#heat canvas")
    assert press("ArrowDown", "ArrowRight").startswith("Rank 1, stage 1")


@pytest.mark.slow
def test_the_wheel_scrolls_a_click_opens_a_step_and_back_keeps_the_controls_true(run, show, tmp_path):
    page = show(run)
    page.click("#zoom-in")
    view = view_ms(page)
    page.hover("#timeline canvas")
    scrolled = page.evaluate("scrollY")
    page.mouse.wheel(0, 200)
    page.wait_for_function(f"() => scrollY > {scrolled}")
    assert view_ms(page) == view
    chart = page.locator("#step_ms canvas")
    chart.click(position={"x": chart.bounding_box()["width"] - 12, "y": 50})
    assert page.input_value("#timeline select").startswith("Step 12")
    page.select_option("#heat select", label="Transfers and waiting")
    assert "is not slow itself" in page.inner_text("#heat")
    page.goto("about:blank")
    page.go_back()
    page.locator("#heat .meaning").filter(has_text="red row").wait_for()
    assert ("waiting" in page.input_value("#heat select")) == ("waits" in page.inner_text("#heat .meaning"))
    shown_ms = view_ms(page)[1]
    page.dispatch_event("#timeline select", "change")
    assert view_ms(page)[1] == shown_ms


@pytest.mark.slow
def test_the_dark_theme_redraws_the_charts(run, show):
    page = show(run)
    light = page.locator("#heat canvas").evaluate("(canvas) => canvas.toDataURL()")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(
        "(light) => document.querySelector('#heat canvas').toDataURL() !== light", arg=light
    )
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 64


def test_restarts_and_checkpoints_are_marked_and_lines_break_where_steps_are_missing(tmp_path):
    write_run(tmp_path, SMALL)
    write_run(
        tmp_path, SMALL.but(first_step=13, start_s=SMALL.start_s + 60, launch="20250615-160000.000-0000")
    )
    edit_lines(tmp_path, "step", lambda line: line["step"] != 7)
    with next(tmp_path.glob(f"rank-00000/{SMALL.launch}*.jsonl")).open("a") as file:
        file.write('{"type":"checkpoint","time_s":1,"step":12,"elapsed_ms":5}\n')
    run = load_run([tmp_path])
    drawn = history(run, run.rows(), Diagnosis())
    assert drawn["marks"] == [{"step": 12, "title": "Checkpoint"}, {"step": 13, "title": "Restart"}]
    assert [drawn["steps"][place] for place in drawn["breaks"]] == [[8, 8], [16, 16]]


@pytest.mark.slow
def test_names_from_the_run_stay_text(run, show, monkeypatch):
    rename_everything(run, HOSTILE + "\udcff")
    (run / "<img src=y onerror=alert(2)>").touch()
    finding = dict.fromkeys(("title", "gain", "evidence", "advice", "has_ended"), HOSTILE)
    monkeypatch.setattr(page_module, "finding_texts", lambda summary: [finding])
    monkeypatch.setattr(page_module, "trouble", lambda summary: [HOSTILE, f"a stack\n{HOSTILE}"])
    page = show(run.rename("<img src=z onerror=alert(3)>"))
    assert page.inner_text("h1") == "<img src=z onerror=alert(3)>"
    assert "<img src=y" in page.inner_text("#notes")
    assert page.inner_text("#verdict + #trouble ~ #findings").count(HOSTILE) == 4
    assert page.inner_text("#trouble").count(HOSTILE) == 2
    assert {text.count(HOSTILE) for text in tooltips(page, "timeline")} == {2}
    assert {text.count(HOSTILE) for text in tooltips(page, "heat")} == {1}
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_the_policy_stops_any_script_but_ours(run, chromium, tmp_path):
    assert main(["report", "run", "--html", "page.html"]) == 0
    path = tmp_path / "page.html"
    assert "default-src &#39;none&#39;" in path.read_text()
    path.write_text(path.read_text().replace("</body>", "<script>document.title = 'ran'</script></body>"))
    visit = browser.visit(chromium, path)
    assert visit.page.title() != "ran" and "Content Security Policy" in visit.complaints[0]


def test_the_typical_step_holds_no_evaluation(tmp_path):
    write_run(tmp_path, SMALL)
    edit_lines(tmp_path, "step", lambda line: line["device_ms"].update(evaluate=50.0 * (line["step"] != 5)))
    run = load_run([tmp_path])
    chosen = _chosen_steps(run, run.rows(), Diagnosis())
    assert [run.steps[row] for row, reasons in chosen.items() if "typical" in reasons] == [5]


def without(*keys):
    return lambda run: edit_lines(run, "step", lambda line: line.update(dict.fromkeys(keys)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda run: edit_lines(run, "step", lambda line: False), "No step has finished yet"),
        (lambda run: edit_lines(run, "step", lambda line: line["step"] == 1), "Step 1 (typical"),
        (lambda run: [path.unlink() for path in run.glob("*/*.spans")], "No span detail"),
        (lambda run: shutil.rmtree(run / "rank-00001"), "No records from rank 1"),
        (without("memory"), "Device memory was not measured"),
        (without("device_ms", "host_ms", "spans", "loss", "step_ms"), "No phase was timed"),
    ],
    ids=["no steps", "one step", "no spans", "missing rank", "no memory", "no figures"],
)
def test_a_partial_run_says_what_is_missing(run, show, damage, expected):
    damage(run)
    assert expected in show(run).inner_text("body")


@pytest.mark.slow
def test_one_slow_rank_among_a_thousand_shows_on_a_small_page(tmp_path, show):
    job = Job(stages=8, dp=128, steps=5, fault=SlowRank(rank=777))
    write_run(tmp_path / "large", job)
    page = show(tmp_path / "large")
    assert os.path.getsize("page.html") < 1e6
    assert "Showing 2 of 128 pipelines. The first holds rank 777, a suspect" in page.inner_text("#timeline")
    assert all(text.startswith("Rank 777,") for text in tooltips(page, "heat", y=3 * (777 // 8) + 1))
    assert "\u25b2 Stage 6, rank 777" in browser.labels(page, "heat")
    assert len(tooltips(page, "heat", y=3 * (777 // 8) + 1)) == 4


def test_a_long_run_is_binned_and_keeps_its_one_spike(run):
    long = load_run([run])
    copies = np.arange(50_000) % SMALL.steps
    long.table = {name: values[copies] for name, values in long.table.items()}
    long.steps, rows = np.arange(1, len(copies) + 1), np.arange(len(copies))
    long.launch_of = long.launch_of[copies]
    long.table["step_ms"][31_415] = 1e6
    drawn = history(long, rows, Diagnosis())
    assert len(drawn["steps"]) == 500 and len(heat_map(long, rows, [])["steps"]) == 60
    spiked = [steps for steps, (_, _, most) in zip(drawn["steps"], drawn["step_ms"]) if most == 1e6]
    assert spiked == [[31_401, 31_500]]


def test_an_unwritable_path_is_one_line(run, capsys):
    assert main(["report", "run", "--html", "absent/page.html"]) == 2
    assert capsys.readouterr().err.endswith(": cannot write absent/page.html: No such file or directory\n")


def test_a_failed_write_leaves_the_earlier_page_whole(run, tmp_path, capsys, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "page.html").write_text("earlier")
    monkeypatch.setattr(os, "replace", fail)
    assert main(["report", "run", "--html", "page.html"]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert (tmp_path / "page.html").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "run"]


def test_the_page_is_written_though_stdout_was_closed(run, monkeypatch, tmp_path):
    def closed(*_):
        raise SystemExit(1)  # What rich does with a broken pipe.

    monkeypatch.setattr("mindspeed_perf.report.terminal.show", closed)
    with pytest.raises(SystemExit):
        main(["report", "run", "--html", "page.html"])
    assert "Pipeline timeline" in (tmp_path / "page.html").read_text()
