"""`data_wait` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.pauses.data_wait import DataWait
from mindspeed_perf.analysis.finding import Finding, hosts_of
from mindspeed_perf.report.causes.description import Description, describe, who
from mindspeed_perf.report.causes.slow_defaults import mask_advice, mask_evidence
from mindspeed_perf.report.wording import ranks_text
from mindspeed_perf.stacks import launch_options as flags


@describe.register(DataWait)
def _data_wait(wait: DataWait, finding: Finding[Any]) -> Description:
    evidence = (
        f"On {who(finding.places)} the device waits up to {wait.wait_ms:,.1f} ms a step for the loader."
    )
    workers = "Add loader workers"
    if wait.loader_workers is not None:
        workers = f"Raise {flags.LOADER_WORKERS_FLAG} from {wait.loader_workers}"
    advice = f"{workers}, tokenize ahead of time, or move the data to faster storage."
    if wait.mask is not None:
        evidence += f" {mask_evidence(wait.mask)}"
        advice = f"{mask_advice(wait.mask)} If a wait remains: {advice}"
    elif wait.others_wait_less:
        advice += " Other ranks wait far less, so check these hosts' disks and free cores first."
    figures = {"wait_ms": round(wait.wait_ms, 3), "hosts": list(hosts_of(finding.places))}
    if wait.mask is not None:
        figures["mask_bytes"] = wait.mask.size_bytes
    return Description(f"Waiting for data: {ranks_text(finding.ranks)}", evidence, advice, figures)
