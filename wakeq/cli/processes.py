"""Runs a listener as child processes, for `wakeq run --processes` and `--reload`."""

import asyncio
import logging
import os
import tempfile
from pathlib import Path

from listener.app import Listener
from listener.scaling.supervisor import Supervisor
from triggers._runtime.lifecycle import run_until_signalled
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.text import printable
from wakeq.cli.shared import (
    Failure,
    LogLevel,
    load_app,
    own_command,
    start_logging,
    time_to_stop,
)

log = get_logger("wakeq.run")


def run_processes(
    spec: str, count: int, reload: bool, host: str, port: int | None, log_level: LogLevel
) -> None:
    app = load_app(spec)
    _check(app, count)
    start_logging(log_level)
    with tempfile.TemporaryDirectory(prefix="wakeq-ports-") as ports:
        command = own_command("run", spec, "--log-level", log_level)
        if port is not None:
            command += ["--port", "0", "--port-folder", ports]
        # Python would trust its cached bytecode after two edits in one second.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} if reload else None
        supervisor = Supervisor(command, grace=time_to_stop(app), env=env)
        if port is not None:
            from wakeq.cli.endpoints import ManyProcesses, serve_endpoints

            serve_endpoints(ManyProcesses(supervisor, Path(ports)), host, port)
        service = _Service(supervisor, count, reload)
        run_until_signalled(service.serve, service.stop)


def _check(app: Listener, count: int) -> None:
    """Refuse now what every child would fail at, or get wrong."""
    app.describe().check()
    subscription = getattr(app.describe().read_settings().bus, "subscription", None)
    if count > 1 and subscription and not all(queue.handling.poll for queue in app.queues):
        raise Failure(
            f"Processes that share the subscription {subscription!r} take each other's triggers: "
            "leave out subscription=, or give every handler poll="
        )


class _Service:
    def __init__(self, supervisor: Supervisor, count: int, reload: bool) -> None:
        self._supervisor, self._count, self._reload = supervisor, count, reload
        self._stopping = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._supervisor.scale(self._count)
        try:
            await (self._restart_on_changes() if self._reload else self._stopping.wait())
        finally:
            await self._supervisor.close()

    def stop(self) -> None:
        if self._loop:
            call_on(self._loop, self._stopping.set)
        else:
            self._stopping.set()

    async def _restart_on_changes(self) -> None:
        from watchfiles import PythonFilter, awatch

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        async for changes in awatch(
            ".",
            watch_filter=PythonFilter(),
            stop_event=self._stopping,
            ignore_permission_denied=True,
        ):
            log.info("%s changed; restarting", printable(os.path.relpath(min(changes)[1])))
            await self._supervisor.close()
            if not self._stopping.is_set():
                self._supervisor.scale(self._count)
