"""`job_slowdown` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.causes.job_slowdown import JobSlowdown
from mindspeed_perf.analysis.causes.job_slowdown.speed_ups import SpeedUp
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.report.causes.description import Description, describe
from mindspeed_perf.report.coincidences import occasions_text
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.wording import milliseconds

_NETWORK = (
    "Check the network for congestion from other jobs, failed links, or errors in the NCCL or HCCL log."
)
_DEVICES = "Check the devices' clocks, power limits and temperature"
_PARTS = {
    Part.COMPUTE: ("compute", f"{_DEVICES}, and whether the data became costlier, as longer documents are."),
    Part.OPTIMIZER: ("the optimizer", f"{_DEVICES}, and the hosts' memory if the optimizer is offloaded."),
    Part.COMMUNICATION_DP: ("the gradient sync", _NETWORK),
    Part.COMMUNICATION_PP: ("pipeline transfers", _NETWORK),
    Part.DATA_WAIT: ("the wait for data", "Check the storage and the loader's workers."),
    Part.HOST_WORK: ("work on the host", "Put a timer around what the script does between steps."),
    Part.STRAGGLER_WAIT: ("the wait for late ranks", "Look at these steps in `mindspeed-perf trace`."),
}
_UNKNOWN = ("time that no span explains", "Look in the job's log and the hosts' for what happened then.")


@describe.register(JobSlowdown)
def _job_slowdown(slow: JobSlowdown, finding: Finding[Any]) -> Description:
    # The bubble is a share of the compute, and grows with it.
    part = Part.COMPUTE if slow.part is Part.BUBBLE else slow.part
    name, advice = _PARTS.get(part, _UNKNOWN)
    evidence = f"A step takes {milliseconds(slow.step_ms)} in place of {milliseconds(slow.earlier_step_ms)}. "
    if slow.part_factor is None:
        evidence += f"What grew most is {name}, and no other finding explains that."
    else:
        evidence += f"On all ranks, the time in {name} grew {slow.part_factor:.2f} times."
    if part is Part.COMPUTE and slow.is_one_group:
        evidence += " They wait for each other in every layer, so one slow rank would look the same."
    if part is Part.COMPUTE and slow.has_experts:
        advice += " In a MoE model, check also whether the routing became uneven."
    figures = {
        "part": part.value,
        "factor": float_or_none(slow.part_factor, 3),
        "step_ms": round(slow.step_ms, 3),
        "earlier_step_ms": round(slow.earlier_step_ms, 3),
    }
    return Description(f"Slowdown of the whole job: {name}", evidence, advice, figures)


@note_text.register
def _speed_up(note: SpeedUp) -> str:
    times = f"from {milliseconds(note.before_ms)} to {milliseconds(note.after_ms)}"
    occasions = f", which coincides with {occasions_text(note.coincides_with)}" if note.coincides_with else ""
    return f"The step time fell {times} in step {note.step}{occasions}."
