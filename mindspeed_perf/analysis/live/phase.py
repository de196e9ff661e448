"""What a job is doing, from its ranks' heartbeats."""

from __future__ import annotations

from mindspeed_perf.analysis.health import Health
from mindspeed_perf.analysis.live.snapshot import Phase
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.schema.spans import SpanKind


def phase_of(launch: RecordedLaunch, health: Health) -> Phase:
    if health.state == "finished":
        return Phase.ENDED
    if not len(launch.steps):
        return Phase.STARTUP
    beats = [log.heartbeat for log in launch.logs.values() if log.heartbeat]
    kinds = {span.kind for beat in beats for span in (beat.ended or beat).open_spans}
    # One rank is enough: the others wait for it, wherever they are.
    if SpanKind.CHECKPOINT.key in kinds:
        return Phase.CHECKPOINT
    return Phase.EVALUATION if SpanKind.EVALUATE.key in kinds else Phase.TRAINING
