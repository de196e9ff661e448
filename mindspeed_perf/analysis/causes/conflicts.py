"""Marks advice that is sound alone, but cannot be taken together with that of the findings before it."""

from __future__ import annotations

from dataclasses import replace

from mindspeed_perf.analysis.causes.advisor import Advisor
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.planning.planner import Planner
from mindspeed_perf.stacks.configuration.choices import Placement
from mindspeed_perf.stacks.launch_options import FlagChange


def with_conflicts(findings: list[Finding[Evidence]], advisor: Advisor) -> list[Finding[Evidence]]:
    marked = []
    taken: list[tuple[FlagChange, Placement]] = []
    for finding in findings:
        remedy = finding.remedy
        if remedy.prediction is not None and finding.continues:
            change = remedy.flags, remedy.prediction.configuration.placement
            if not taken or advisor.ask(_can_be_combined, *taken, change) is True:
                taken.append(change)
            else:
                remedy = replace(remedy, is_alternative=True)
        marked.append(replace(finding, remedy=remedy))
    return marked


def _can_be_combined(planner: Planner, *changes: tuple[FlagChange, Placement]) -> bool:
    if len({placement for _, placement in changes} - {planner.configuration.placement}) > 1:
        return False
    add = [word for flags, _ in changes for word in flags.add]
    remove = [flag for flags, _ in changes for flag in flags.remove]
    return planner.is_safe(planner.what_if(add, without=remove))
