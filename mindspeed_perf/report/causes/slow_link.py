"""`slow_link` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.communication.slow_link import SlowLink
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe, who
from mindspeed_perf.report.wording import ranks_text

_TRANSFERS = {"pp": "Pipeline transfers between", "dp": "Gradient syncs among"}


@describe.register(SlowLink)
def _slow_link(link: SlowLink, finding: Finding[Any]) -> Description:
    what = _TRANSFERS.get(link.axis, f"A step's {link.axis.upper()} collectives among")
    evidence = (
        f"{what} {who(link.slowest)} take {link.factor * link.normal_ms:,.1f} ms once all sides are there, "
        f"against {link.normal_ms:,.1f} ms {'at other times' if link.against_own_past else 'elsewhere'}."
    )
    if link.slow_paths > 1:
        evidence += f" In all, {link.slow_paths} links are slow."
    if link.shared_host is not None:
        evidence += f" Each has an end on {link.shared_host}."
    advice = (
        f"Test the network or interconnect between {who(finding.places)}, or move the job off those hosts."
    )
    if link.shared_host is not None:
        advice = f"Test the network adapters and cables of {link.shared_host}, or move the job off that host."
    figures = {
        "factor": round(link.factor, 2),
        "group": link.axis,
        "hosts": list(finding.remedy.hosts_to_check),
    }
    return Description(f"Slow link: {ranks_text(finding.ranks)}", evidence, advice, figures)
