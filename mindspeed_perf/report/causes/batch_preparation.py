"""`batch_preparation` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.pauses.batch_preparation import BatchPreparation
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe, who
from mindspeed_perf.report.causes.slow_defaults import mask_advice, mask_evidence
from mindspeed_perf.report.wording import milliseconds, ranks_text


@describe.register(BatchPreparation)
def _batch_preparation(preparation: BatchPreparation, finding: Finding[Any]) -> Description:
    mask = preparation.mask
    evidence = (
        f"On {who(finding.places)} the device waits up to {milliseconds(preparation.wait_ms)} a microbatch "
        f"in batch-generator, where the loaded batch is copied and broadcast. {mask_evidence(mask)}"
    )
    figures = {"microbatch_wait_ms": round(preparation.wait_ms, 3), "mask_bytes": mask.size_bytes}
    return Description(
        f"Preparing batches: {ranks_text(finding.ranks)}", evidence, mask_advice(mask), figures
    )
