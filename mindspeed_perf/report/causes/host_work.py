"""`host_work` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.pauses.host_work import HostWork
from mindspeed_perf.analysis.finding import Finding, hosts_of
from mindspeed_perf.report.causes.description import Description, describe, who
from mindspeed_perf.report.causes.slow_defaults import host_settings_advice
from mindspeed_perf.report.wording import milliseconds, ranks_text


@describe.register(HostWork)
def _host_work(work: HostWork, finding: Finding[Any]) -> Description:
    everywhere = work.on_all_ranks and not work.single_rank
    where = "between one train_step and the next" if work.between_steps else "inside train_step"
    evidence = (
        f"On {'every rank' if everywhere else who(finding.places)} the host spends "
        f"{milliseconds(work.work_ms)} outside the schedule, {where}, while the device is idle."
    )
    if not work.on_all_ranks:
        evidence += " The other ranks wait."
    if work.timer is not None:
        evidence += f" Your timer {work.timer.name} covers {milliseconds(work.timer.ms)}."
        advice = f"Move the work in {work.timer.name} to a background thread, or do it less often."
    else:
        if everywhere:
            evidence += " If a barrier follows that work, one rank may be doing it and the others waiting."
        advice = (
            "Look for logging, uploads or other file access there, and do it less often or in a background "
            "thread. A timer from mindspeed_perf.get_timers() around the code will be named here."
        )
        if work.settings:
            advice = f"{host_settings_advice(work.settings)} If work remains: {advice}"
        if work.may_be_loader:
            advice += " Data wait is not measured there, so it may also be the loader."
    figures = {
        "work_ms": round(work.work_ms, 3),
        "timer": None if work.timer is None else work.timer.name,
        "between_steps": work.between_steps,
        "hosts": list(hosts_of(finding.places)),
    }
    title = f"Host work: {'all ranks' if everywhere else ranks_text(finding.ranks)}"
    return Description(title + (f", in {work.timer.name}" if work.timer else ""), evidence, advice, figures)
