"""A verification's result as plain text or JSON, with its secrets masked for a bug report."""

from __future__ import annotations

import dataclasses
import json
import shlex
from typing import Any

from mindspeed_perf.report.plural import plural
from mindspeed_perf.schema.core_list import format_core_list
from mindspeed_perf.verify import events
from mindspeed_perf.verify.comparison import Losses, StepTimes
from mindspeed_perf.verify.job_run import JobRun
from mindspeed_perf.verify.masking import Masker
from mindspeed_perf.verify.rank_report import DeviceInUse, RankReport
from mindspeed_perf.verify.verification import Result


def as_json(result: Result, warnings: list[str], masker: Masker) -> str:
    values = {
        "verdict": result.verdict.value,
        "problems": result.problems,
        "notes": result.notes,
        "versions": result.job.versions,
        "device": result.job.device,
        "settings": result.job.settings,
        "runs": [
            {"package": _switch(run), "exit_status": run.exit_status, "log": str(run.log_path)}
            for run in result.runs
        ],
        "losses": result.losses,
        "step_time": result.step_time,
        "events": result.event_timers,
        "patches": {report.rank: report.patches for report in result.ranks},
        "log_tail": result.log_tail,
        "warnings": warnings,
    }
    return json.dumps({"command": masker.command, **_masked(values, masker)}, indent=2)


def as_text(result: Result, warnings: list[str], masker: Masker) -> str:
    sections = {
        "Losses": _losses(result.losses) if result.losses else [],
        "Step time": _step_time(result.step_time) if result.losses else [],
        "Patches": _patches(result.ranks),
        "Event timers": _events(result.event_timers) if result.event_timers else [],
        "Logs": [f"{_switch(run):3}  {run.log_path}" for run in result.runs],
        "End of the last log": result.log_tail,
        "Notes": [*warnings, *result.notes],
    }

    def indented(rows: list[str]) -> list[str]:
        return [f"  {masker.text(row)}" for row in rows]

    lines = ["Job", f"  command   {shlex.join(masker.command)}", *indented(_job(result.job)), ""]
    for title, rows in sections.items():
        if rows:
            lines += [title, *indented(rows), ""]
    return "\n".join([*lines, f"Result: {result.verdict.value}", *indented(result.problems)])


def _masked(value: Any, masker: Masker) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _masked(item, masker) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, masker) for item in value]
    return masker.text(value) if isinstance(value, str) else value


def _switch(run: JobRun) -> str:
    return "on" if run.package_on else "off"


def _job(job: RankReport) -> list[str]:
    used = job.device or DeviceInUse("unknown", None)
    versions = ", ".join(f"{name} {version}" for name, version in job.versions.items())
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in job.settings.items())
    return [
        f"versions  {versions}",
        f"device    {used.kind}" + (f" ({used.name})" if used.name else ""),
        f"settings  {settings or 'none set'}",
    ]


def _losses(losses: Losses) -> list[str]:
    worst, noise = losses.worst, losses.off_difference
    verdict = "match within the job's own noise" if noise else "identical"
    if not losses.match:
        verdict = "differ"
    lines = [f"{verdict}: {losses.compared} compared, to the {losses.digits} digits that the log prints"]
    if noise:
        lines.append(f"not deterministic: runs with the package off differ by up to {noise:.1e} (relative)")
    else:
        lines.append("runs with the package off are identical")
    if worst:
        size = "" if losses.on_difference is None else f" by {losses.on_difference:.1e}"
        lines.append(
            f"on differs from the nearest run off{size}: "
            f"{worst.loss} is {worst.off or 'missing'} off, {worst.on or 'missing'} on"
        )
    return lines


def _step_time(times: StepTimes | None) -> list[str]:
    if times is None:
        return ["not measured: no logged iteration is left after the warm-up"]
    off = ", ".join(f"{median:.1f}" for median in times.off_ms)
    on = ", ".join(f"{median:.1f}" for median in times.on_ms)
    return [
        f"on / off {times.ratio:.3f}x "
        f"({times.least_ratio:.3f} to {times.most_ratio:.3f} between single runs)",
        f"each run's median of {times.lines} logged iterations: off {off} ms; on {on} ms",
        f"the runs with the package off are {max(times.off_ms) / min(times.off_ms) - 1:.1%} apart",
    ]


def _patches(reports: list[RankReport]) -> list[str]:
    """Ranks that agree share a line."""
    groups: dict[str, dict[str, set[int]]] = {}
    for report in reports:
        for name, patch in report.patches.items():
            state = f"{patch.state}: {patch.reason}" if patch.reason else patch.state
            groups.setdefault(name, {}).setdefault(state, set()).add(report.rank)
        if not report.patches:
            groups.setdefault("all", {}).setdefault("unknown: it ended abruptly", set()).add(report.rank)
    return [
        f"{name:12}  {plural('rank', len(ranks))} {format_core_list(ranks)}  {state}"
        for name, states in groups.items()
        for state, ranks in states.items()
    ]


def _events(checked: events.Checked | events.NotChecked) -> list[str]:
    if isinstance(checked, events.NotChecked):
        return [f"not checked: {checked.error}"]
    if not checked.spans:
        return ["no events to check: on CPU, timers use the host clock"]
    return [f"{checked.device}, {span.describe()}" for span in checked.spans]
