"""A snapshot as metrics. Dashboards read these names, so none is ever renamed or removed."""

from __future__ import annotations

import math
import time
from typing import Iterable

from prometheus_client import Metric

from mindspeed_perf.analysis.alerts import suspects_of
from mindspeed_perf.analysis.causes.memory.leak import MemoryLeak
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.verdict import State
from mindspeed_perf.report.wording import printable, ranks_text

PREFIX = "mindspeed_perf_"
#: All are gauges.
HELP = {
    "refresh_timestamp_seconds": "When the watch last looked at the run.",
    "verdict": "1 for the present verdict, 0 for the others.",
    "phase": "1 for what the job is doing, 0 for the other phases.",
    "last_step": "The number of the last finished step.",
    "last_step_duration_seconds": "How long the last finished step took.",
    "last_step_timestamp_seconds": "When the last finished step ended, on the job's clock.",
    "loss": "The loss of the last finished step.",
    "samples_per_second": "Throughput in samples, over the latest steps.",
    "tokens_per_second": "Throughput in tokens, over the latest steps.",
    "mfu_ratio": "Model FLOPs utilization, over the latest steps.",
    "goodput_ratio": "The share of the whole job's time in steps that survived.",
    "time_ratio": "The share of the whole job's time in each part.",
    "time_left_seconds": "Estimated time until the job's last step.",
    "memory_peak_bytes": "Peak allocated memory of the device with the least room.",
    "memory_capacity_bytes": "All the memory of the device with the least room.",
    "memory_headroom_ratio": "The share of that device's memory that its peak leaves free.",
    "memory_time_left_seconds": "Estimated time until a leak fills a device or a host.",
    "finding_info": "A finding that continues.",
    "finding_gain_ratio": "Estimated share of the time that fixing a continuing finding would save.",
    "suspect_info": "A rank that a hang, a death or a continuing fault leads back to.",
    "rank_info": "The stage, host and device of each rank of the latest launch.",
}
# More than these single nobody out.
_MOST_SUSPECTS = 64


class _Gauges:
    def __init__(self, run_name: str) -> None:
        self._run_name = printable(run_name)
        self.by_name: dict[str, Metric] = {}

    def add(self, name: str, value: float | None, **labels: object) -> None:
        """What is not measured is left out."""
        if value is None or not math.isfinite(value):
            return
        if name not in self.by_name:
            self.by_name[name] = Metric(PREFIX + name, HELP[name], "gauge")
        # The library escapes quotes and line ends, but cannot encode a name that was not UTF-8.
        texts = {key: _label(str(text)) for key, text in labels.items() if text not in (None, "")}
        self.by_name[name].add_sample(PREFIX + name, {"run": self._run_name, **texts}, value)


def _label(text: str) -> str:
    return text if text.isprintable() else printable(text)


def metrics_of(snapshot: Snapshot, run_name: str) -> list[Metric]:
    gauges = _Gauges(run_name)
    gauges.add("refresh_timestamp_seconds", time.time())
    for state in State:
        gauges.add("verdict", int(state is snapshot.verdict.state), verdict=state.value)
    for phase in Phase:
        gauges.add("phase", int(phase is snapshot.phase), phase=phase.value)
    if snapshot.run is not None and snapshot.diagnosis is not None:
        _add_progress(gauges, snapshot)
        _add_memory(gauges, snapshot, snapshot.diagnosis)
        _add_findings(gauges, snapshot.diagnosis)
        suspects = suspects_of(snapshot)
        for place in suspects if len(suspects) <= _MOST_SUSPECTS else ():
            gauges.add("suspect_info", 1, rank=place.rank)
        for rank, log in sorted(snapshot.run.launches[-1].logs.items()):
            place, uuid = log.place, log.header.device_uuid
            index = place.device.partition(":")[2]
            gauges.add("rank_info", 1, rank=rank, stage=place.stage, host=place.host, device=index, uuid=uuid)
    return list(gauges.by_name.values())


def _add_progress(gauges: _Gauges, snapshot: Snapshot) -> None:
    if step := snapshot.last_step:
        gauges.add("last_step", step.number)
        gauges.add("last_step_duration_seconds", None if step.step_ms is None else step.step_ms / 1e3)
        gauges.add("last_step_timestamp_seconds", step.end_s)
        gauges.add("loss", step.loss)
    gauges.add("samples_per_second", snapshot.samples_per_second)
    gauges.add("tokens_per_second", snapshot.tokens_per_second)
    gauges.add("mfu_ratio", snapshot.mfu_fraction)
    gauges.add("goodput_ratio", snapshot.goodput_fraction)
    for part, fraction in (snapshot.time_fractions or {}).items():
        gauges.add("time_ratio", fraction, part=part.value)
    gauges.add("time_left_seconds", snapshot.time_left_s)


def _add_memory(gauges: _Gauges, snapshot: Snapshot, diagnosis: Diagnosis) -> None:
    if memory := snapshot.memory:
        gauges.add("memory_peak_bytes", memory.peak_allocated_bytes)
        gauges.add("memory_capacity_bytes", memory.place.total_bytes)
        gauges.add("memory_headroom_ratio", memory.free_fraction)
    full_steps = [
        leak.full_step
        for leak in (fault.evidence for fault in diagnosis.continuing_faults)
        if isinstance(leak, MemoryLeak)
        and leak.full_step is not None
        and leak.full_step <= (leak.planned_steps or math.inf)
    ]
    step_ms = snapshot.summary.median_step_ms if snapshot.summary else None
    if full_steps and step_ms and snapshot.last_step:
        steps_left = max(0, min(full_steps) - snapshot.last_step.number)
        gauges.add("memory_time_left_seconds", steps_left * step_ms / 1e3)


def _add_findings(gauges: _Gauges, diagnosis: Diagnosis) -> None:
    gains: dict[tuple[str, str], list[float]] = {}
    for finding in diagnosis.findings:
        if finding.continues:
            own = gains.setdefault((finding.cause, _ranks_label(finding.ranks)), [])
            own += [] if finding.gain_fraction is None else [finding.gain_fraction]
    for (cause, ranks), own in gains.items():
        gauges.add("finding_info", 1, cause=cause, ranks=ranks)
        gauges.add("finding_gain_ratio", max(own, default=None), cause=cause, ranks=ranks)


def _ranks_label(ranks: Iterable[int]) -> str:
    """Such as "0-3, 8", and empty for the whole job."""
    return ranks_text(ranks).partition(" ")[2]
