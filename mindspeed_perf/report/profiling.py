"""What `mindspeed-perf profile` says."""

from __future__ import annotations

from typing import Iterator

from mindspeed_perf.analysis.profiling.job import Outcome
from mindspeed_perf.report.wording import duration, printable, ranks_text, size
from mindspeed_perf.schema.profiles import Request


def asked(request: Request, wait_s: float) -> str:
    steps = _steps(request.first_step, request.first_step + request.num_steps - 1)
    return (
        f"Asked {ranks_text(request.ranks)} to trace {steps}, in about {duration(wait_s)}.\n"
        "The whole job will pause while the traces are written: expect seconds, and up to a minute or two "
        "for long steps.\nCtrl-C withdraws the request."
    )


def traces(outcomes: list[Outcome], device_kind: str | None) -> Iterator[str]:
    answers = []
    for one in outcomes:
        if one.answer is not None:
            answers.append(one.answer)
            steps = _steps(one.answer.first_step, one.answer.last_step)
            yield printable(f"Rank {one.rank}, {steps}, {size(one.size_bytes)}: {one.path}")
    if not answers:
        return
    if len({answer.first_step for answer in answers}) > 1:
        yield "The ranks traced different steps, because some heard of the request late."
    yield f"The longest pause of a rank was {duration(max(answer.pause_s or 0.0 for answer in answers))}."
    if device_kind == "npu":
        yield "Parse each folder with torch_npu.profiler.profiler.analyse(FOLDER), where CANN is installed."
    else:
        yield "Open a trace in Perfetto (ui.perfetto.dev)."


def failures(outcomes: list[Outcome]) -> list[str]:
    return [printable(f"no trace of rank {one.rank}: {one.problem}") for one in outcomes if one.problem]


def _steps(first: int | None, last: int | None) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"
