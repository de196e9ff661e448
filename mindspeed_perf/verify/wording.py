"""A trial's result as plain text, for a terminal or a bug report."""

from __future__ import annotations

import shlex
from typing import Any

from mindspeed_perf.schema.core_list import format_core_list
from mindspeed_perf.verify import events


def as_text(result: dict[str, Any]) -> str:
    compared = result["losses"] is not None
    sections = {
        "Job": _job(result),
        "Losses": _losses(result["losses"]) if compared else [],
        "Step time": _step_time(result["step_time"]) if compared else [],
        "Patches": _patches(result["patches"]),
        "Event timers": _events(result["events"]) if compared else [],
        "Logs": [f"{run['package']:3}  {run['log']}" for run in result["runs"]],
        "End of the last log": result["log_tail"],
        "Notes": [*result["warnings"], *result["notes"]],
    }
    lines = []
    for title, rows in sections.items():
        if rows:
            lines += [title, *(f"  {row}" for row in rows), ""]
    return "\n".join([*lines, f"Result: {result['verdict']}", *(f"  {text}" for text in result["problems"])])


def _job(result: dict[str, Any]) -> list[str]:
    used = result["device"] or {"kind": "unknown", "name": None}
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in result["settings"].items())
    return [
        f"command   {shlex.join(result['command'])}",
        f"versions  {', '.join(f'{name} {version}' for name, version in result['versions'].items())}",
        f"device    {used['kind']}" + (f" ({used['name']})" if used["name"] else ""),
        f"settings  {settings or 'none set'}",
    ]


def _losses(losses: dict[str, Any]) -> list[str]:
    worst, noise = losses["worst"], losses["off_difference"]
    verdict = (
        "differ" if not losses["match"] else "match within the job's own noise" if noise else "identical"
    )
    lines = [
        f"{verdict}: {losses['compared']} compared, to the {losses['digits']} digits that the log prints"
    ]
    if noise:
        lines.append(f"not deterministic: runs with the package off differ by up to {noise:.1e} (relative)")
    else:
        lines.append("runs with the package off are identical")
    if worst:
        size = "" if losses["on_difference"] is None else f" by {losses['on_difference']:.1e}"
        lines.append(
            f"on differs from the nearest run off{size}: "
            f"{worst['loss']} is {worst['off'] or 'missing'} off, {worst['on'] or 'missing'} on"
        )
    return lines


def _step_time(times: dict[str, Any] | None) -> list[str]:
    if times is None:
        return ["not measured: no logged iteration is left after the warm-up"]
    off, on = (", ".join(f"{median:.1f}" for median in times[key]) for key in ("off_ms", "on_ms"))
    return [
        f"on / off {times['ratio']:.3f}x "
        f"({times['least_ratio']:.3f} to {times['most_ratio']:.3f} between single runs)",
        f"each run's median of {times['lines']} logged iterations: off {off} ms; on {on} ms",
        f"the runs with the package off are {max(times['off_ms']) / min(times['off_ms']) - 1:.1%} apart",
    ]


def _patches(by_rank: dict[str, dict[str, Any]]) -> list[str]:
    """Ranks that agree share a line."""
    groups: dict[str, dict[str, set[int]]] = {}
    for rank, patches in by_rank.items():
        for name, patch in patches.items():
            reason = f": {patch['reason']}" if patch["reason"] else ""
            groups.setdefault(name, {}).setdefault(patch["state"] + reason, set()).add(int(rank))
        if not patches:
            groups.setdefault("all", {}).setdefault("unknown: it ended abruptly", set()).add(int(rank))
    return [
        f"{name:12}  rank{'s' * (len(ranks) > 1)} {format_core_list(ranks)}  {state}"
        for name, states in groups.items()
        for state, ranks in states.items()
    ]


def _events(checked: dict[str, Any]) -> list[str]:
    if "error" in checked:
        return [f"not checked: {checked['error']}"]
    if not checked["spans"]:
        return ["no events to check: on CPU, timers use the host clock"]
    return [f"{checked['device']}, {events.describe(row)}" for row in checked["spans"]]
