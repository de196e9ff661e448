"""Puts one configuration's findings in order, and says which of them the first one hides."""

from __future__ import annotations

from dataclasses import replace

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gains import by_batch_size, share_in_steps

_MUCH_MORE = 1.3


def in_order(context: Context) -> list[Finding[Evidence]]:
    """Faults that continue, then what is lost by design, then faults that have ended; each by gain."""
    findings = [_as_planned(context, each).over_all_time(context.run) for each in context.findings]
    findings.sort(key=sort_key)
    first = findings[:1]
    for index, finding in enumerate(findings[1:], 1):
        if finding.continues and finding.evidence.is_fault and finding.gain_fraction is not None:
            gain_after_first = context.gain_after(finding, first) or 0.0
            gain_after_first *= share_in_steps(context.run, finding.episode.between)
            if gain_after_first >= _MUCH_MORE * finding.gain_fraction + context.least_gain:
                findings[index] = replace(finding, gain_after_first=gain_after_first)
    return findings


def _as_planned(context: Context, finding: Finding[Evidence]) -> Finding[Evidence]:
    """The planner goes by the latest batch size, and a finding's gain is that of all its steps."""
    is_alone = not any(each.evidence.is_fault and each is not finding for each in context.findings)
    if finding.planned_gain is None or not is_alone or len(by_batch_size(context.run, context.rows)) > 1:
        return finding
    return replace(finding, gain_fraction=finding.planned_gain, latest_gain=finding.planned_gain)


def sort_key(finding: Finding[Evidence]) -> tuple[bool, bool, bool, float]:
    return not finding.continues, not finding.is_urgent, not finding.evidence.is_fault, -finding.best_estimate
