"""`gc_pause` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.pauses.gc_pause import GC_SETTING, GcPause
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe
from mindspeed_perf.stacks import launch_options as flags


@describe.register(GcPause)
def _gc_pause(pause: GcPause, finding: Finding[Any]) -> Description:
    if pause.aligned:
        when = "on all ranks in the same steps"
    else:
        when = "often" if pause.single_rank else "at moments of their own, and all others wait each time"
    if finding.remedy.setting:
        setting = "=".join(finding.remedy.setting)
        advice = f"Set {setting}, so that all ranks collect in the same steps, seldom and briefly."
    elif not pause.aligned:
        advice = f"Something collects beside {flags.MANUAL_GC_FLAG}: "
        advice += "look for gc.collect() and gc.enable() in the script."
    elif pause.scheduled_by_megatron:
        advice = f"Collect less often: raise {flags.MANUAL_GC_INTERVAL_FLAG}."
    else:
        advice = (
            f"Collect less often: raise {GC_SETTING}." if pause.scheduled_by_us else "Collect less often."
        )
    evidence = f"Ranks collect garbage {when}; the longest total in one step was {pause.longest_ms:,.0f} ms."
    figures = {"longest_ms": round(pause.longest_ms, 3), "together": round(pause.together, 3)}
    return Description("Garbage collection", evidence, advice, figures)
