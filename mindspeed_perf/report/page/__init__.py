"""The report as one HTML page that needs no network."""

from __future__ import annotations

import base64
import hashlib
import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Sequence

import jinja2
from markupsafe import Markup

from mindspeed_perf import __version__
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.report import wording
from mindspeed_perf.report.accounting import efficiency_figures, time_bar, timer_tables
from mindspeed_perf.report.configuration_changes import change_figures
from mindspeed_perf.report.details import detail_tables
from mindspeed_perf.report.files import replacing
from mindspeed_perf.report.findings import finding_texts
from mindspeed_perf.report.health import trouble
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.page.bars import compute_bars, expert_bars, memory_bars
from mindspeed_perf.report.page.heat_map import heat_map
from mindspeed_perf.report.page.history import history
from mindspeed_perf.report.page.timeline import suspect_ranks, timeline
from mindspeed_perf.report.summary import STAGE_CAPTION, STAGE_COLUMNS, figures, headline, stage_rows
from mindspeed_perf.report.verdict import VerdictText, verdict_text

_HERE = Path(__file__).parent
_SCRIPTS = ("plot.js", "timeline.js", "charts.js")


def write(
    path: str | os.PathLike[str],
    run: StepTable,
    rows: Array,
    summary: Summary,
    diagnosis: Diagnosis,
    is_live: bool = False,
) -> None:
    """A live page reloads itself, and says how old it is."""
    # Rendered first: that takes seconds, and a process that is killed meanwhile must leave no draft.
    text = _render(_SCRIPTS, is_live, _contents(run, rows, summary, diagnosis))
    with replacing(path) as file:
        file.write(text.encode())


def write_without_run(path: str | os.PathLike[str], title: str, verdict: VerdictText) -> None:
    """A live page for a run that has not started or cannot be read."""
    empty = dict.fromkeys(("headline", "trouble", "findings", "changes", "notes", "has_steps", "data"), "")
    with replacing(path) as file:
        file.write(_render((), True, {**empty, "title": title, "verdict": verdict}).encode())


def _render(scripts: Sequence[str], is_live: bool, contents: dict[str, object]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    style, script = _source("page.css"), "".join(map(_source, ["age.js", *scripts] if is_live else scripts))
    return environment.from_string(_source("page.html")).render(
        # Only our own script and style may run, and nothing may be fetched.
        policy=f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'",
        style=Markup(style),
        script=Markup(script),
        version=__version__,
        written=datetime.now(timezone.utc).isoformat(timespec="seconds") if is_live else None,
        **contents,
    )


def _contents(run: StepTable, rows: Array, summary: Summary, diagnosis: Diagnosis) -> dict[str, object]:
    suspects = suspect_ranks(summary, diagnosis)
    return {
        "title": run.title,
        "headline": headline(summary),
        "verdict": verdict_text(summary, diagnosis),
        "findings": finding_texts(diagnosis),
        "changes": change_figures(summary.configuration_changes),
        "trouble": trouble(summary.health),
        "notes": [note_text(note) for note in (*summary.notes, *diagnosis.notes)],
        "has_steps": summary.analysed_steps.count > 0,
        "figures": figures(summary, diagnosis),
        "stage_columns": STAGE_COLUMNS,
        "stage_rows": stage_rows(summary, diagnosis),
        "stage_caption": STAGE_CAPTION,
        "efficiency": efficiency_figures(summary),
        "time_bar": time_bar(summary, diagnosis),
        "detail_tables": [*detail_tables(diagnosis.breakdown), *timer_tables(summary)],
        "memory": memory_bars(summary),
        "compute": compute_bars(diagnosis.breakdown),
        "experts": expert_bars(diagnosis.breakdown),
        "data": {
            "suspect_ranks": suspects,
            "hosts_since_step": _hosts_since_step(run),
            "timeline": timeline(run, run.with_outliers(rows), diagnosis, suspects),
            "history": history(run, run.with_outliers(rows), diagnosis),
            "heat": heat_map(run, rows, suspects),
        },
    }


def _hosts_since_step(run: StepTable) -> int:
    """The ranks' hosts are the latest ones. One that took another's place did not run the earlier steps."""
    configuration = run.configuration_of[run.launch_of]
    earlier = run.steps[configuration < configuration.max(initial=0)]
    return int(earlier.max(initial=-1)) + 1


def _visible(value: object) -> object:
    """Control characters and undecodable bytes in names are spelled out."""
    return wording.printable(value) if type(value) is str else value


def _source(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
