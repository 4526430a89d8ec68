"""Serves /health and /metrics from what listeners already know, without a storage request."""

import contextlib
import json
import os
import socket
import socketserver
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, Protocol

from prometheus_client import REGISTRY, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from listener import telemetry
from listener.app import Listener
from listener.scaling.supervisor import Supervisor
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from wakeq.cli.shared import CommandError

log = get_logger("wakeq.run")

_LOOP_TIMEOUT = 3
_CHILD_TIMEOUT = _LOOP_TIMEOUT + 1
_SERVING = ("ok", "degraded")
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Source(Protocol):
    def health(self) -> dict[str, Any]:
        """Has a "status", which is one of `_SERVING` while work gets done."""

    def metrics(self) -> bytes: ...


class OneProcess:
    def __init__(self, app: Listener) -> None:
        self._app = app
        export_to_prometheus()

    def health(self) -> dict[str, Any]:
        serving, queues = self._app._serving, [q.query_state() for q in self._app.queues]
        if not (serving and serving.started):
            status = "starting"
        elif serving.stopping.is_set():
            status = "stopping"
        else:
            answered = threading.Event()
            call_on(serving.loop, answered.set)
            status = "degraded" if any(queue.link == "down" for queue in queues) else "ok"
            status = status if answered.wait(_LOOP_TIMEOUT) else "stuck"
        return {"status": status, "pid": os.getpid(), "queues": list(map(asdict, queues))}

    def metrics(self) -> bytes:
        return generate_latest()


class ManyProcesses:
    """Asks each child, on the loopback port that it wrote to a file named by its process id."""

    def __init__(self, supervisor: Supervisor, port_folder: Path) -> None:
        self._supervisor, self._port_folder = supervisor, port_folder

    def health(self) -> dict[str, Any]:
        processes = [json.loads(answer) for answer in self._ask_all("/health").values()]
        statuses, wanted = [process["status"] for process in processes], self._supervisor.wanted
        status = "degraded" if set(statuses) & set(_SERVING) else "down"
        status = "ok" if 0 < wanted <= statuses.count("ok") else status
        return {"status": status, "wanted": wanted, "processes": processes}

    def metrics(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        answers = self._ask_all("/metrics")
        merged: dict[str, Metric] = {}
        for pid, text in answers.items():
            for family in text_string_to_metric_families(text):
                blank = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, blank).samples += [
                    sample._replace(labels=sample.labels | {"process": str(pid)})
                    for sample in family.samples
                ]
        alive = GaugeMetricFamily("wakeq_processes", "Processes that answered", len(answers))
        return [alive, *merged.values()]

    def _ask_all(self, path: str) -> dict[int, str]:
        pids = list(self._supervisor.pids)
        with ThreadPoolExecutor(max(1, len(pids))) as pool:
            answers = pool.map(lambda pid: self._ask(pid, path), pids)
            return {pid: answer for pid, answer in zip(pids, answers, strict=True) if answer}

    def _ask(self, pid: int, path: str) -> str | None:
        """None from a child that is starting, or has gone."""
        try:
            port = int((self._port_folder / str(pid)).read_text())
            with contextlib.closing(
                HTTPConnection("127.0.0.1", port, timeout=_CHILD_TIMEOUT)
            ) as child:
                child.request("GET", path)
                return child.getresponse().read().decode()
        except (OSError, ValueError, HTTPException):
            return None


def start_server(source: Source, host: str, port: int, port_folder: Path | None = None) -> None:
    """Serve on a thread for as long as the process lives."""
    try:
        server = _Server(source, host, port)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"Cannot serve on {host} port {port}: {error}") from None
    port = server.server_address[1]
    if port_folder:
        (port_folder / str(os.getpid())).write_text(str(port))
    else:
        shown = f"[{host}]" if ":" in host else host
        log.info("Serving /health and /metrics on http://%s:%d", shown, port)
    threading.Thread(
        target=server.serve_forever, args=[3600], name="wakeq-http", daemon=True
    ).start()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = os.name == "posix"  # On Windows it would share a port that is in use.
    daemon_threads = True

    def __init__(self, source: Source, host: str, port: int) -> None:
        self.source = source
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Request)

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("A request for health or metrics failed", exc_info=True)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path, source = self.path.partition("?")[0], self.server.source
        if path == "/metrics":
            self._answer(200, _METRICS_TYPE, source.metrics())
        elif path == "/health":
            health = source.health()
            status = 200 if health["status"] in _SERVING else 503
            self._answer(status, "application/json", json.dumps(health).encode() + b"\n")
        else:
            self._answer(404, "text/plain", b"Try /health or /metrics\n")

    do_HEAD = do_GET

    def _answer(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """No line for each request."""


def export_to_prometheus() -> None:
    """Add them to the default registry, beside the process's and the application's own."""
    latency = Histogram(
        "wakeq_latency_seconds",
        telemetry.LATENCY_MEANING,
        _labels(telemetry.about("")),
        buckets=telemetry.LATENCY_BUCKETS,
    )
    telemetry.latency_observers.append(
        lambda queue, seconds: latency.labels(*telemetry.about(queue).values()).observe(seconds)
    )
    REGISTRY.register(_Collector())


class _Collector:
    def collect(self) -> Iterator[Metric]:
        for metric in telemetry.observed_metrics():
            name = metric.name.replace(".", "_")
            kind, suffix = ("counter", "_total") if metric.is_counter else ("gauge", "")
            family = Metric(name, metric.meaning, kind)
            for seen in metric.read():
                family.add_sample(name + suffix, _labels(seen.attributes or {}), seen.value)
            yield family


def _labels(attributes: Mapping[str, object]) -> dict[str, str]:
    return {name.replace(".", "_"): str(value) for name, value in attributes.items()}
