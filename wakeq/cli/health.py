"""Serves /health and /metrics from what listeners already know, without a storage request."""

import asyncio
import json
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web
from prometheus_client import REGISTRY, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from listener import telemetry
from listener.app import Listener
from listener.scaling.supervisor import Supervisor
from pubsub import tracing
from triggers._runtime.forks import never_finalize
from triggers._runtime.log import get_logger
from triggers._runtime.pool import ThreadPool
from triggers._runtime.tasks import all_of
from wakeq.cli.shared import CommandError

log = get_logger("wakeq.run")

_LOOP_TIMEOUT = 3
_CHILD_TIMEOUT = _LOOP_TIMEOUT + 1
_IDLE_CONNECTION_TIMEOUT = 10
_HEALTHY = ("ok", "degraded")
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Source(Protocol):
    """What the server reports on: this process, or its children."""

    async def health(self) -> dict[str, Any]:
        """Has a "status", which is one of `_HEALTHY` while work gets done."""

    async def metrics(self) -> bytes: ...


def start_server(source: Source, host: str, port: int, port_folder: Path | None = None) -> None:
    """Serve for as long as the process lives. A child writes its port to `port_folder`."""
    ipv6 = ":" in host
    try:
        listening = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            dualstack_ipv6=ipv6 and socket.has_dualstack_ipv6(),
        )
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        raise CommandError(f"Cannot serve on {host} port {port}: {error}") from None
    port = listening.getsockname()[1]
    # The server has a loop of its own, so that it can report that the listener's is stuck.
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPool(name="wakeq-http"))
    never_finalize(loop)
    loop.run_until_complete(_serve(source, listening))
    threading.Thread(target=loop.run_forever, name="wakeq-http", daemon=True).start()
    if port_folder:
        (port_folder / str(os.getpid())).write_text(str(port))
    else:
        shown = f"[{host}]" if ipv6 else host
        log.info("Serving /health and /metrics on http://%s:%d", shown, port)


async def _serve(source: Source, listening: socket.socket) -> None:
    async def health(request: web.Request) -> web.Response:
        report = await source.health()
        return web.Response(
            status=200 if report["status"] in _HEALTHY else 503,
            body=json.dumps(report).encode() + b"\n",
            content_type="application/json",
        )

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await source.metrics(), headers={"Content-Type": _METRICS_TYPE})

    async def other(request: web.Request) -> web.Response:
        return web.Response(status=404, text="Try /health or /metrics\n")

    app = web.Application()
    app.add_routes(
        [web.get("/health", health), web.get("/metrics", metrics), web.get("/{path:.*}", other)]
    )
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=_IDLE_CONNECTION_TIMEOUT)
    await runner.setup()
    await web.SockSite(runner, listening).start()


class OneProcess:
    def __init__(self, app: Listener) -> None:
        self._app = app
        _export_to_prometheus()

    async def health(self) -> dict[str, Any]:
        status: str = await asyncio.to_thread(self._app.status, _LOOP_TIMEOUT)
        queues = [queue.query_state() for queue in self._app.queues]
        if status == "running":
            status = "degraded" if any(queue.link == "down" for queue in queues) else "ok"
        return {"status": status, "pid": os.getpid(), "queues": list(map(asdict, queues))}

    async def metrics(self) -> bytes:
        # The application's own collectors may be slow, and must not hold up /health.
        return await asyncio.to_thread(generate_latest)


class ManyProcesses:
    """Asks each child, on the loopback port that it wrote to a file named by its process id."""

    def __init__(self, supervisor: Supervisor, port_folder: Path) -> None:
        self._supervisor, self._port_folder = supervisor, port_folder

    async def health(self) -> dict[str, Any]:
        processes = [json.loads(answer) for answer in (await self._ask_all("/health")).values()]
        statuses, wanted = [process["status"] for process in processes], self._supervisor.wanted
        status = "degraded" if set(statuses) & set(_HEALTHY) else "down"
        status = "ok" if 0 < wanted <= statuses.count("ok") else status
        return {"status": status, "wanted": wanted, "processes": processes}

    async def metrics(self) -> bytes:
        answers = await self._ask_all("/metrics")
        return await asyncio.to_thread(generate_latest, _ChildrenCollector(answers))

    async def _ask_all(self, path: str) -> dict[int, str]:
        pids = list(self._supervisor.pids)
        async with ClientSession(
            connector=TCPConnector(limit=0), timeout=ClientTimeout(_CHILD_TIMEOUT)
        ) as session:
            answers = await all_of([self._ask(session, pid, path) for pid in pids])
        return {pid: answer for pid, answer in zip(pids, answers, strict=True) if answer}

    async def _ask(self, session: ClientSession, pid: int, path: str) -> str | None:
        """None from a child that is starting, has gone, or failed to answer."""
        try:
            port = int((self._port_folder / str(pid)).read_text())
            async with session.get(f"http://127.0.0.1:{port}{path}") as response:
                return None if response.status == 500 else await response.text()
        except (OSError, ValueError, ClientError):
            return None


class _ChildrenCollector:
    """Merges the children's metrics, and labels each sample with its process."""

    def __init__(self, answers: dict[int, str]) -> None:
        self._answers = answers

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for pid, text in self._answers.items():
            for family in text_string_to_metric_families(text):
                blank = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, blank).samples += [
                    sample._replace(labels=sample.labels | {"process": str(pid)})
                    for sample in family.samples
                ]
        alive = GaugeMetricFamily("wakeq_processes", "Processes that answered", len(self._answers))
        return [alive, *merged.values()]


def _export_to_prometheus() -> None:
    """Add the listener's metrics to the default registry, beside the application's own.

    This does not use OpenTelemetry's SDK, whose version and provider the application chooses.
    """
    latency = Histogram(
        "wakeq_latency_seconds",
        telemetry.LATENCY_MEANING,
        _labels(tracing.attributes("")),
        buckets=telemetry.LATENCY_BUCKETS,
    )
    telemetry.latency_observers.append(
        lambda queue, seconds: latency.labels(*tracing.attributes(queue).values()).observe(seconds)
    )
    REGISTRY.register(_ListenerCollector())


class _ListenerCollector:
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
