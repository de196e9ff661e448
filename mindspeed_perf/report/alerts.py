"""An alert as JSON. Scripts read these keys, so none is ever renamed or removed."""

from __future__ import annotations

import time

from mindspeed_perf.analysis.alerts import Alert, suspects_of
from mindspeed_perf.analysis.finding import hosts_of
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.findings import diagnosis_json
from mindspeed_perf.report.verdict import verdict_text


def alert_json(alert: Alert, run_name: str) -> Json:
    snapshot, suspects = alert.snapshot, suspects_of(alert.snapshot)
    summary, diagnosis = snapshot.summary, snapshot.diagnosis
    sentence, findings = f"Cannot read the run: {snapshot.problem}.", []
    if summary is not None and diagnosis is not None:
        sentence = verdict_text(summary, diagnosis).sentence
        described = zip(diagnosis.findings, diagnosis_json(diagnosis)["findings"])
        findings = [json for finding, json in described if finding.evidence.is_fault and finding.continues]
    return {
        "event": alert.event.value,
        "verdict": snapshot.verdict.state.value,
        "previous_verdict": alert.previous.value if alert.previous else None,
        "verdict_sentence": sentence,
        "phase": snapshot.phase.value,
        "state": summary.health.state if summary else None,
        "run": run_name,
        "launch": snapshot.run.launches[-1].name if snapshot.run else None,
        "step": snapshot.last_step.number if snapshot.last_step else None,
        "time_s": round(time.time(), 3),
        "suspect_ranks": [place.rank for place in suspects],
        "suspect_hosts": list(hosts_of(suspects)),
        "findings": findings,
    }
