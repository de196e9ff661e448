"""A summary in sentences and cells, for the terminal and the page alike. All of it is plain text."""

from __future__ import annotations

from mindspeed_perf.analysis.liveness import ranks_text
from mindspeed_perf.analysis.sources.rank_log import Json

MISSING = "-"
STAGE_COLUMNS = ("Stage", "Compute", "Data wait", "Communication", "Optimizer", "Idle", "Peak memory")
_MOST_GROUPS = 6
_CAUSES = {
    "stage_imbalance": "Heavy stage",
    "slow_rank": "Slow compute",
    "sequence_imbalance": "Uneven microbatches",
    "data_wait": "Waiting for data",
    "gc_pause": "Garbage collection",
    "slow_link": "Slow link",
    "memory_pressure": "Memory pressure",
    "bubble": "Pipeline bubble (by design)",
}


def milliseconds(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.{1 if abs(value) < 1000 else 0}f} ms"


def percent(fraction: float | None, digits: int = 1) -> str:
    return MISSING if fraction is None else f"{fraction:.{digits}%}"


def gibibytes(value: float | None) -> str:
    return MISSING if value is None else f"{value / 2**30:.1f} GiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Names come from the run, and must not move a terminal's cursor."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def headline(summary: Json) -> str:
    layout = summary["layout"]
    axes = ", ".join(
        f"{axis.upper()} {layout[axis]}" for axis in ("tp", "pp", "dp", "cp", "ep") if layout[axis] > 1
    )
    parts = [
        counted(summary["ranks"], "rank") + (f" on {summary['device']}" if summary["device"] else ""),
        axes,
        counted(layout["chunks"], "chunk") if layout["chunks"] > 1 else "",
        f"{layout['microbatches']} microbatches" if layout["microbatches"] else "",
        counted(summary["steps"], "step"),
        "" if summary["health"]["state"] == "unknown" else summary["health"]["state"],
    ]
    return " | ".join(filter(None, parts))


def figures(summary: Json) -> list[tuple[str, str]]:
    step_ms, job, window = summary["step_ms"], summary["job"], summary["analysed_steps"]
    rates = [
        f"{summary[key]:,.{digits}f} {unit}"
        for key, digits, unit in (
            ("samples_per_second", 1, "samples/s"),
            ("tokens_per_second", 0, "tokens/s, padding included"),
        )
        if summary[key] is not None
    ]
    rows = [
        ("Step time", f"{milliseconds(step_ms['median'])} median, {milliseconds(step_ms['p95'])} p95"),
        ("Throughput", "; ".join(rates)),
    ]
    if summary["layout"]["pp"] > 1:
        formula = summary["theoretical_bubble_fraction"]
        theory = (
            f"no formula for {summary['schedule']}" if formula is None else f"{percent(formula)} in theory"
        )
        rows.append(("Bubble", f"{percent(summary['measured_bubble_fraction'])} measured, {theory}"))
    if job["launches"] > 1:
        lost = f"{duration(job['downtime_s'])} down, {counted(job['redone_steps'], 'step')} redone"
        rows.append(("Restarts", f"{job['launches'] - 1}: {lost}"))
    pauses = [
        f"{duration(job['checkpoint_s'])} in {counted(job['checkpoints'], 'checkpoint')}"
        if job["checkpoints"]
        else "",
        f"{duration(job['evaluation_s'])} in evaluation" if job["evaluation_s"] else "",
    ]
    rows.append(("Outside steps", ", ".join(filter(None, pauses))))
    if summary["overhead_fraction"] is not None:
        rows.append(("Our own cost", f"about {percent(summary['overhead_fraction'], 2)} of a step"))
    if summary.get("replay_error") is not None:
        slowdown = "" if summary["slowdown"] is None else f"{summary['slowdown']:.2f} times an even job; "
        sample = f"{counted(summary['replayed_steps'], 'step')} of {window['count']:,} replayed"
        doubt = "" if summary["estimates_reliable"] else ", so gains are unreliable"
        rows.append(("Slowdown", f"{slowdown}{sample}, {percent(summary['replay_error'])} off{doubt}"))
    if window["count"]:
        warm_up = window["warm_up_left_out"]
        left_out = f"; {counted(warm_up, 'warm-up step')} left out" if warm_up else ""
        rows.append(("Analysed", f"steps {window['first']} to {window['last']}{left_out}"))
    return [(label, text) for label, text in rows if text]


def findings(summary: Json) -> list[dict[str, str]]:
    listed = []
    for finding in summary.get("findings", ()):
        title, gain = _CAUSES[finding["cause"]], finding["gain_fraction"]
        if finding["cause"] in ("slow_rank", "slow_link", "data_wait"):
            title += f": {ranks_text(finding['ranks'])}"
        elif finding["stage"] is not None and finding["cause"] != "gc_pause":
            title += f": stage {finding['stage']}"
        doubt = "" if summary["estimates_reliable"] or finding["cause"] == "bubble" else " (unreliable)"
        saving = "no price" if gain is None else f"about {percent(gain, 0)} to gain{doubt}"
        listed.append(
            {"title": title, "gain": saving, "evidence": finding["evidence"], "advice": finding["advice"]}
        )
    return listed


def stage_rows(summary: Json) -> list[tuple[str, ...]]:
    return [
        (
            str(stage["stage"]),
            *(
                milliseconds(stage[f"{name}_ms"])
                for name in ("compute", "data", "communication", "optimizer")
            ),
            percent(stage["idle_fraction"]),
            gibibytes(stage["peak_memory_bytes"])
            + (f" of {stage['total_memory_bytes'] / 2**30:.0f}" if stage["total_memory_bytes"] else ""),
        )
        for stage in summary["stages"]
    ]


def trouble(summary: Json) -> list[str]:
    """Which ranks ran out of memory, failed or stopped, and where."""
    health = summary["health"]
    lines = []
    for event in health["out_of_memory"][-_MOST_GROUPS:]:
        held = ", ".join(
            f"{gibibytes(event['memory'].get(f'{name}_bytes'))} {name}" for name in ("allocated", "reserved")
        )
        lines.append(
            f"Rank {event['rank']} ran out of memory in step {event['step']}, "
            f"in {event['where'] or 'no timed span'}: "
            f"{held}, microbatches in flight: {event['in_flight']}."
        )
    for group in health["groups"][:_MOST_GROUPS]:
        hosts = ", ".join(group["hosts"][:3]) + (", ..." if len(group["hosts"]) > 3 else "")
        what = f"failed with {group['error']}" if group["error"] else group["state"]
        step = "" if group["step"] is None else f" in step {group['step']}"
        quiet = f", with no progress for {duration(group['quiet_s'])}" if group["stack"] else ""
        differs = " This differs from the rest: look here first." if group["differs"] else ""
        who = ranks_text(group["ranks"]).capitalize()
        lines.append(f"{who} ({hosts}) {what}{step}, in {group['where']}{quiet}.{differs}")
        if group["stack"] and group is health["groups"][0]:
            lines.append("".join(group["stack"]).rstrip())
    if len(health["groups"]) > _MOST_GROUPS:
        lines.append(f"{len(health['groups']) - _MOST_GROUPS} more groups of ranks are listed by --json.")
    return lines
