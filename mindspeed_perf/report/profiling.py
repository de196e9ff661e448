"""What `mindspeed-perf profile` says."""

from __future__ import annotations

from typing import Iterator

from mindspeed_perf.analysis.profiling.job import Obstacle, Outcome, Problem, Untraceable
from mindspeed_perf.report.wording import duration, printable, ranks_text, size
from mindspeed_perf.schema.profiles import Request

_OBSTACLES = {
    Obstacle.FAILED: "it has failed",
    Obstacle.NOT_RECORDING: "it no longer records",
    Obstacle.NO_HEARTBEAT: "it has no heartbeat",
    Obstacle.FINISHED: "it has finished",
    Obstacle.SILENT: "it is not running: its heartbeat has stopped",
    Obstacle.STALLED: "it is stalled, and a trace needs steps; `mindspeed-perf report` shows where",
    Obstacle.OLDER_RELEASE: "it runs an older release of mindspeed_perf, which takes no requests",
    Obstacle.REQUESTS_OFF: "it refuses requests: {}",
    Obstacle.REFUSED: "it refused, because {}",
    Obstacle.REQUEST_REMOVED: "the request was removed or replaced",
    Obstacle.REQUEST_UNSEEN: "it did not see the request; is this the folder that the job writes to?",
    Obstacle.NOTHING_WRITTEN: "its profiler left no trace in {}; the job's log may say why",
}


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
    return [printable(f"no trace of rank {one.rank}: {_why(one.problem)}") for one in outcomes if one.problem]


def untraceable(error: Untraceable) -> str:
    return f"cannot trace rank {error.rank}: {_why(error.problem)}"


def _why(problem: Problem) -> str:
    detail = problem.detail
    if problem.obstacle is Obstacle.REQUESTS_OFF:
        detail = detail or "MINDSPEED_PERF_PROFILE=0"
    return _OBSTACLES[problem.obstacle].format(detail)


def _steps(first: int | None, last: int | None) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"
