"""Real `promtool` and a real Prometheus on loopback."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from mindspeed_perf.report import prometheus
from tests.support.launch import ROOT

SHIPPED = Path(prometheus.__file__).parent
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), str(ROOT / ".cache/prometheus")]))
    return path or pytest.skip(f"{name} is not installed: run scripts/install_prometheus.sh")


def promtool(*words, given=None):
    done = subprocess.run(
        [program("promtool"), *map(str, words)], input=given, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stdout + done.stderr


def fetch(url):
    with _WITHOUT_PROXY.open(url, timeout=10) as response:
        return response.read().decode()


def wait_until(is_done, seconds=60):
    deadline_s = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.05)


def dashboard_queries(run):
    dashboard = json.loads((SHIPPED / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            queries.append(f'{metric}{{{label}="$run"}}')
    return [query.replace("$run", run) for query in queries]


@contextlib.contextmanager
def scraping(target, folder):
    """Gives a function that answers a query."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(SHIPPED / "rules.yml")],
        "scrape_configs": [{"job_name": "watch", "static_configs": [{"targets": [target]}]}],
    }
    Path(folder, "prometheus.yml").write_text(json.dumps(config))
    command = ["timeout", "600", program("prometheus"), "--config.file=prometheus.yml"]
    command += ["--storage.tsdb.path=tsdb", f"--web.listen-address={address}", "--log.level=warn"]

    def answer(query):
        text = fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        return json.loads(text)["data"]["result"]

    def has_scraped():
        assert server.poll() is None, "Prometheus has ended"
        with contextlib.suppress(OSError):
            return answer("up == 1")

    with subprocess.Popen(command, cwd=folder) as server:
        try:
            wait_until(has_scraped)
            yield answer
        finally:
            server.terminate()
