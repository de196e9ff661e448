"""What the planner assumed or could not measure, in words."""

from __future__ import annotations

from mindspeed_perf.analysis.planning.memory import MemoryGrows, MemoryNote
from mindspeed_perf.analysis.planning.memory.failures import FailedLaunch
from mindspeed_perf.analysis.planning.time import TimeNote
from mindspeed_perf.report.plan import left_out
from mindspeed_perf.report.wording import size

_ABOUT_TIME = {
    TimeNote.EQUAL_LAYERS: "No detail step timed every layer, so layers count as equal and ranges are wider.",
    TimeNote.NO_TRANSFER_TIMES: "No transfer between stages was timed, so ranges are wider.",
    TimeNote.LOADER_BOUND: "The job waits for its data loader, so a faster model may only wait longer.",
    TimeNote.ONLY_FIRST_STEP: "Only the first step has finished. It says little about speed, so run more.",
    TimeNote.UNEXPLAINED_TIME: (
        "The schedule with healthy ranks misses the measured step by more than 10%, so ranges are wider. "
        "If `report` names a fault, fix that first."
    ),
}
_ABOUT_MEMORY = {
    MemoryNote.FROM_SHAPE: (
        "No detail step measured every layer's activations. They come from the model's shape, scaled to the "
        "recorded peaks, so memory ranges are wider."
    ),
    MemoryNote.UNEXPLAINED: "The layers' bytes do not add up to the recorded memory, so ranges are wider.",
    MemoryNote.VARIES: "Memory varies with the experts' routing or the data, so later steps may need more.",
    MemoryNote.NO_STEADY_PEAK: (
        "Fewer than two steps finished, and a first step needs less memory than later ones. "
        "The current peaks are estimates too."
    ),
}


def about_time(note: TimeNote) -> str:
    return _ABOUT_TIME[note]


def about_memory(note: MemoryNote) -> str:
    return _ABOUT_MEMORY[note]


def memory_grows(note: MemoryGrows) -> str:
    return (
        f"Memory grows by {size(note.bytes_per_step)} in each step. A configuration fits only if it has room "
        "for that until the job's last step."
    )


def failed_launch(note: FailedLaunch) -> str:
    return (
        f"Launch {note.name} ran out of memory with other flags. So those do not fit, and nothing is "
        "recommended that needs about as much."
    )


#: A function for each kind of note, which its argument's annotation names.
SENTENCES = (about_time, about_memory, memory_grows, failed_launch, *left_out.SENTENCES)
