"""Which ranks are suspect, which ran out of memory, failed or stopped, and where, in words."""

from __future__ import annotations

import time
from typing import Sequence

from mindspeed_perf.analysis.health import Health, OutOfMemory, RankGroup
from mindspeed_perf.analysis.health.collectives import Wait
from mindspeed_perf.analysis.health.positions import Position
from mindspeed_perf.analysis.health.suspects import Reason
from mindspeed_perf.analysis.sources.records import DevicePosition, Ending, OpenSpan
from mindspeed_perf.report.plural import counted, plural
from mindspeed_perf.report.wording import duration, gibibytes, ranks_text

STACK_FRAMES = 6
_MOST_GROUPS = 6
_MOST_HOSTS = 3
_NO_SPAN = "no timed span"
_OUR_FRAME = "/mindspeed_perf/runtime/"
_LAST_PRINTABLE_S = 2**35
_EVIDENCE = {
    Reason.DEVICE_ERROR: "the device reports an error",
    Reason.DEVICE_STUCK: "the device does not finish its work, and no other rank is seen to hold it up",
    Reason.HOLDS_LOCK: "native code holds Python's lock",
    Reason.WAITS_FOR_NOBODY: "no progress, and no other rank is seen to hold it up",
    Reason.SKIPPED_COLLECTIVE: "not in the same collective as the rest of the group",
    Reason.STILL_RUNNING: "still at work while all other ranks wait",
}
_CHECK_DEVICE = (
    "check that device and its host (nvidia-smi or npu-smi, and dmesg), and restart without it. If another "
    "device hangs at the same place, run with CUDA_LAUNCH_BLOCKING=1 or ASCEND_LAUNCH_BLOCKING=1 to find "
    "the kernel."
)
_ADVICE = {
    Reason.DEVICE_ERROR: _CHECK_DEVICE,
    Reason.DEVICE_STUCK: _CHECK_DEVICE,
    Reason.HOLDS_LOCK: "look at the last call of the suspect's stack. `py-spy dump --native` shows more.",
    Reason.WAITS_FOR_NOBODY: "look at what the last call of the suspect's stack waits for, such as storage, "
    "a data worker or the device.",
    Reason.SKIPPED_COLLECTIVE: "find the collective in the stacks below, and the condition under which the "
    "suspect skips or adds one. Every member of a group must call the same collectives in the same order.",
    Reason.STILL_RUNNING: "check whether the suspect has more batches or iterations than the other ranks.",
}
_ADVICE_BY_ENDING = {
    "exception": "read the suspect's traceback in the job's log. Later errors usually follow from it.",
    "exit": "find why the suspect exits, from its stack and the job's log.",
    "return": "check whether the suspect has fewer batches or iterations than the other ranks.",
    "signal": "look in the scheduler's log and the host's for who sent the signal.",
    "vanished": "look in the launcher's log for the exit status or signal, and in the host's dmesg for the "
    "out-of-memory killer or a device fault. If the process still exists, it is frozen or cannot write to "
    "the run directory.",
}
# The first that begins one of a group's roles names it.
_GROUP_NAMES = {
    "world": "world",
    "pipeline_model_parallel": "pipeline",
    "tensor_model_parallel": "tensor-parallel",
    "data_parallel": "data-parallel",
    "expert_model_parallel": "expert-parallel",
    "context_parallel": "context-parallel",
    "model_parallel": "model-parallel",
}


def trouble(health: Health, with_stacks: bool = True) -> list[str]:
    """An entry of several lines is a stack."""
    lines = []
    if health.groups:
        lines += [_suspects_text(health), *_last_progress(health), f"Next: {_advice(health)}"]
    lines += map(_wait_text, health.waits[:_MOST_GROUPS])
    lines += map(_out_of_memory_text, health.out_of_memory[-_MOST_GROUPS:])
    groups = [*health.suspect_groups, *(group for group in health.groups if not group.differs)]
    shown: dict[tuple[str, ...], int] = {}
    for group in groups[:_MOST_GROUPS]:
        lines.append(_group_text(group))
        if with_stacks and (frames := _last_frames(group.position.stack)):
            if frames in shown:
                lines[-1] += f" The stack ends as that of rank {shown[frames]}."
            else:
                shown[frames] = group.ranks[0]
                lines.append("".join(frames).rstrip())
    if len(groups) > _MOST_GROUPS:
        lines.append(f"--json lists {counted(len(groups) - _MOST_GROUPS, 'more group')} of ranks.")
    return lines


def _last_frames(stack: tuple[str, ...]) -> tuple[str, ...]:
    """Without our wrappers, which only pass a call on. A rank that is inside our code is shown there."""
    callers = [frame for frame in stack[:-1] if _OUR_FRAME not in frame]
    return (*callers, *stack[-1:])[-STACK_FRAMES:]


def _suspects_text(health: Health) -> str:
    if health.suspects is None:
        return f"The job has {health.state}. The evidence does not single out a rank."
    ranks, position = health.suspects.ranks, health.suspect_groups[0].position
    who = _who(ranks, sorted({host for group in health.suspect_groups for host in group.hosts}))
    if position.ending is not None and health.suspects.reason is Reason.ENDED_FIRST:
        evidence = f"ended first, {_ending_text(position.ending)}"
    else:
        evidence = _EVIDENCE[health.suspects.reason]
    return f"{plural('Suspect', len(ranks))}: {who}: {evidence}."


def _last_progress(health: Health) -> list[str]:
    if health.last_progress_s is None or not 0 < health.last_progress_s < _LAST_PRINTABLE_S:
        return []
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(health.last_progress_s))
    return [f"Last progress: {moment} UTC, by the job's clock."]


def _advice(health: Health) -> str:
    if health.suspects is not None:
        ending = health.suspect_groups[0].position.ending
        if ending is not None and health.suspects.reason is Reason.ENDED_FIRST:
            return _ADVICE_BY_ENDING[ending.how]
        return _ADVICE[health.suspects.reason]
    if health.unrecorded_ranks:
        return (
            f"the cause may lie with the {counted(health.unrecorded_ranks, 'rank')} without records. "
            "Name every node's folder, or read the job's log."
        )
    if health.hung:
        return (
            "compare the stacks below. If all ranks are in the same collective or transfer, check the "
            "network and the NCCL or HCCL log. If the work is only long, raise MINDSPEED_PERF_STALL_S."
        )
    if health.state == "failed":
        return "read the first error in the job's log."
    return "look in the scheduler's log for a time limit, a preemption or a cancellation."


def _wait_text(wait: Wait) -> str:
    name = wait.op.strip("_").replace("_", "-") if wait.op else "collective"
    if wait.sequence is not None:
        name += f" {wait.sequence}"
    else:
        name = ("an " if name.startswith("a") else "a ") + name
    names = [text for role, text in _GROUP_NAMES.items() if any(one.startswith(role) for one in wait.roles)]
    names = names or [role.replace("_", " ") for role in wait.roles]
    group = f"the {names[0]} group" if names else "a process group"
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    have = "has" if len(wait.absent) == 1 else "have"
    return (
        f"{ranks_text(wait.ranks).capitalize()} {verb} in {name} of {group}, "
        f"which {ranks_text(wait.absent)} {have} not entered."
    )


def position_text(position: Position) -> str:
    if position.open_spans:
        return spans_text(position.open_spans)
    if position.step is None:
        return "set-up"
    return "an unknown span" if position.holds_lock else _NO_SPAN


def spans_text(spans: Sequence[OpenSpan]) -> str:
    return " > ".join(map(_span_text, spans))


def _span_text(span: OpenSpan) -> str:
    if span.microbatch is None:
        return span.name
    chunk = "" if span.chunk is None else f", chunk {span.chunk}"
    return f"{span.name} (microbatch {span.microbatch}{chunk})"


def _in_step(step: int | None) -> str:
    return "" if step is None else f" in step {step}"


def _out_of_memory_text(event: OutOfMemory) -> str:
    allocated = gibibytes(event.memory.get("allocated_bytes"))
    reserved = gibibytes(event.memory.get("reserved_bytes"))
    return (
        f"Rank {event.rank} ran out of memory{_in_step(event.step)}, "
        f"in {spans_text(event.open_spans) or _NO_SPAN}: "
        f"{allocated} allocated, {reserved} reserved, microbatches in flight: {event.microbatches_in_flight}."
    )


def _who(ranks: list[int], hosts: list[str]) -> str:
    hosts = hosts if len(hosts) <= _MOST_HOSTS else [*hosts[:_MOST_HOSTS], "..."]
    return f"{ranks_text(ranks)} ({', '.join(hosts)})"


def _ending_text(ending: Ending) -> str:
    if ending.how == "exception":
        after = " after losing a peer" if ending.peer_lost else ""
        status = "" if ending.status is None else f" (exit status {ending.status})"
        return f"with {ending.error or 'an exception'}{after}{status}"
    if ending.how == "exit":
        return (
            "by raising SystemExit" if ending.status is None else f"by sys.exit with status {ending.status}"
        )
    if ending.how == "signal":
        return f"by {ending.signal or 'a signal'}"
    return (
        "at the end of the script" if ending.how == "return" else "by vanishing: its heartbeat just stopped"
    )


def _group_text(group: RankGroup) -> str:
    position = group.position
    what = "is running" if position.state == "running" else position.state
    if position.ending is not None and position.ending.how != "vanished":
        what += " " + _ending_text(position.ending)
    # A rank that was killed at work has moved on since its last beat.
    is_stale = position.state == "stopped" and (group.quiet_s or 0.0) < 1 and not position.holds_lock
    where = "last seen in" if is_stale else "in"
    who = _who(group.ranks, group.hosts)
    who = who[0].upper() + who[1:]  # `capitalize` would change the hosts' names too.
    text = f"{who} {what}{_in_step(position.step)}, {where} {position_text(position)}"
    if position.collective:
        text += f", calling {position.collective}"
    if position.holds_lock:
        text += ", where native code holds Python's lock"
    elif position.stack and position.state != "failed" and (group.quiet_s or 0.0) >= 1:
        text += f", with no progress for {duration(group.quiet_s)}"
    return f"{text}.{_device_text(position.device)}"


def _device_text(device: DevicePosition | None) -> str:
    if device is not None and device.state == "error":
        return f" The device raised {device.error}."
    if device is not None and device.state == "behind":
        return f" The device is still{_in_step(device.step)}, in {spans_text(device.open_spans) or _NO_SPAN}."
    return ""
