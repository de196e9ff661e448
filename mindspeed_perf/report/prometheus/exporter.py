"""Hands the latest metrics to Prometheus: through a node-exporter text file, a server, or both."""

from __future__ import annotations

import os
from typing import Callable

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.registry import Collector

from mindspeed_perf.analysis.live.snapshot import Snapshot
from mindspeed_perf.report.files import replacing
from mindspeed_perf.report.prometheus.metrics import metrics_of
from mindspeed_perf.schema.errors import UserError


class Exporter(Collector):
    def __init__(
        self, run_name: str, path: str | None, address: tuple[str, int] | None, tell: Callable[[str], None]
    ) -> None:
        self._run_name, self._path, self._tell = run_name, path, tell
        self._metrics: list[Metric] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._has_written = self._is_failing = False
        if path is not None and not os.path.isdir(os.path.dirname(path) or "."):
            raise UserError(f"cannot write {path}: its folder does not exist")
        self._server = None
        if address is not None:
            host, port = address
            shown_host = f"[{host}]" if ":" in host else host
            try:
                self._server, _ = start_http_server(port, host, self._registry)
            except (OSError, UnicodeError) as error:
                raise UserError(f"cannot listen on {shown_host}:{port}: {error}") from error
            tell(f"Serving metrics at http://{shown_host}:{self._server.server_port}/metrics")

    def collect(self) -> list[Metric]:
        return self._metrics

    def update(self, snapshot: Snapshot) -> None:
        # Replaced whole, so a scrape sees one refresh, and a series that no longer holds is gone.
        self._metrics = metrics_of(snapshot, self._run_name)
        if self._path is not None:
            self._write(self._path)

    def _write(self, path: str) -> None:
        """A path that never worked is a mistake. A full disk later on must not end the watch."""
        try:
            with replacing(path) as file:
                file.write(generate_latest(self._registry))
        except UserError as error:
            if not self._has_written:
                raise
            if not self._is_failing:
                self._tell(f"The metrics file is out of date: {error}")
            self._is_failing = True
        else:
            self._has_written, self._is_failing = True, False

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()
