"""One real `pretrain()` in CPU mode, watched from before its start, through a straggler and a hang."""

import json
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.launch import JOBS, start_pretrain, start_python

pytestmark = pytest.mark.slow

FLAGS = "--pipeline-model-parallel-size 1 --num-layers 1 --global-batch-size 4 --train-iters 5000"
SETTINGS = {"MINDSPEED_PERF_DIR": "run", "MINDSPEED_PERF_STALL_S": 3, "MINDSPEED_PERF_DETAIL_EVERY": 0}
PATIENCE_S = 120


class Observer:
    """What an operator has: the alerts that the command got, and the metrics on loopback."""

    def __init__(self, folder, watch):
        self._folder, self._watch = folder, watch
        self._address = watch.wait_for(r"http://127\.0\.0\.1:\d+/metrics")[0]
        self._alerts_seen = 0

    def alerts(self):
        path = self._folder / "alerts.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def metric(self, name, **labels):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self._address, timeout=PATIENCE_S) as reply:
            return value_in(reply.read().decode(), name, **labels)

    def wait_until(self, condition):
        deadline_s = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            assert time.monotonic() < deadline_s, f"{self._watch.output[-6000:]}\n{self.alerts()}"
            time.sleep(0.25)
        return result

    def next_alert(self, condition):
        """A busy machine is a real fault, so other alerts may come in between."""

        def matching():
            new = list(enumerate(self.alerts(), 1))[self._alerts_seen :]
            return next(((count, alert) for count, alert in new if condition(alert)), None)

        self._alerts_seen, alert = self.wait_until(matching)
        return alert


def value_in(text, name, **labels):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name == f"mindspeed_perf_{name}" and labels.items() <= sample.labels.items():
                return sample.value
    return None


def blames_rank_1(alert):
    return any((one["cause"], one["ranks"]) == ("slow_rank", [1]) for one in alert["findings"])


def test_a_straggler_and_a_hang_raise_alerts_and_metrics_and_the_job_recovers(tmp_path):
    words = ["-m", "mindspeed_perf", "watch", "run", "--interval", 1, "--alert-after", 1]
    words += ["--on-alert", "tee -a alerts.jsonl", "--listen", 0, "--prometheus-file", "job.prom"]
    with start_python([*words, "--html", "page.html"], cwd=tmp_path, timeout=900) as watch:
        seen = Observer(tmp_path, watch)
        watch.wait_for("Waiting for the run to start")
        script = JOBS / "steered_job.py"
        with start_pretrain(tmp_path, FLAGS, script=script, env=SETTINGS, timeout=900) as job:
            seen.wait_until(lambda: seen.metric("verdict", verdict="healthy"))
            seen.wait_until(lambda: seen.metric("last_step") >= 15)
            healthy_rate = seen.metric("samples_per_second")
            assert seen.metric("rank_info", rank="1") == 1 and 0 < seen.metric("goodput_ratio") < 1

            (tmp_path / "slow").touch()
            straggler = seen.next_alert(blames_rank_1)
            assert (straggler["verdict"], straggler["phase"]) == ("degraded", "training")
            seen.wait_until(lambda: (seen.metric("finding_gain_ratio", cause="slow_rank") or 0) > 0.2)
            seen.wait_until(lambda: seen.metric("samples_per_second") < healthy_rate)

            (tmp_path / "hang").touch()
            hang = seen.next_alert(lambda alert: alert["verdict"] == "down" and alert["suspect_ranks"])
            assert (hang["state"], hang["phase"], hang["suspect_ranks"]) == ("stalled", "training", [1])
            seen.wait_until(lambda: value_in((tmp_path / "job.prom").read_text(), "verdict", verdict="down"))
            seen.wait_until(lambda: "<title>DOWN" in (tmp_path / "page.html").read_text())
            assert seen.metric("last_step_timestamp_seconds") < hang["time_s"]

            (tmp_path / "slow").unlink()
            (tmp_path / "hang").unlink()
            recovery = seen.next_alert(lambda alert: alert["verdict"] == "healthy")
            assert recovery["event"] == "recovered" and recovery["step"] > hang["step"]
            seen.wait_until(lambda: seen.metric("finding_gain_ratio", cause="slow_rank") is None)

            (tmp_path / "stop").touch()
            job.wait().check()
        seen.wait_until(lambda: seen.metric("phase", phase="ended"))
        watch.wait_for(r"\| finished \|")
        watch.process.terminate()
        log = watch.wait().check().output
    assert "Slow compute: rank 1" in log and "Suspect: rank 1" in log and "Traceback" not in log
    assert [alert["event"] for alert in seen.alerts() if alert["verdict"] == "down"].count("worsened") == 1
