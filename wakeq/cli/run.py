"""`wakeq run`: serves a listener, in this process or in several."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from listener.app import Listener
from listener.scaling.supervisor import RESTARTS, Supervisor
from listener.service import create_task_that_cannot_exit
from triggers._runtime.lifecycle import Lifecycle, run_until_signalled
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers._runtime.text import printable
from wakeq.cli.shared import (
    AppSpec,
    CommandError,
    LogLevel,
    LogLevelOption,
    load_app,
    own_command,
    start_logging,
    time_to_stop,
)

log = get_logger("wakeq.run")

_NOT_EMPTY = "Stopped by a signal before the queues were empty"


def run(
    spec: AppSpec,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Run this many processes, and restart one that dies."),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file in this folder changes.")
    ] = False,
    until_empty: Annotated[
        bool, typer.Option("--until-empty", help="Exit once nothing is ready or running.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65_535, help="Serve /health and /metrics here.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address for --port.")] = "127.0.0.1",
    log_level: LogLevelOption = None,
    port_folder: Annotated[Path | None, typer.Option(hidden=True)] = None,
    retire_signal: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a listener until it is interrupted.

    SIGINT or SIGTERM lets running handlers finish; a second signal exits at once.
    """
    if reload and until_empty:
        raise typer.BadParameter("give --reload or --until-empty, not both")
    if processes or reload:
        return _run_processes(spec, processes or 1, reload, until_empty, host, port, log_level)
    app = load_app(spec)
    start_logging(log_level)
    if retire_signal:
        signal.signal(retire_signal, lambda *_: app.retire())
    if port is not None:
        from wakeq.cli.health import OneProcess, start_server

        start_server(OneProcess(app), host, port, port_folder)
    try:
        return _run_until_empty(app) if until_empty else app.run()
    except OSError as error:  # `main` would cut it to one line, and its traceback is needed.
        raise RuntimeError("the listener failed; the cause is above") from error


def _run_until_empty(app: Listener) -> None:
    """Like `app.run`, but a signal is a failure: a job's platform must know that work is left."""
    signalled = False

    def stop() -> None:
        nonlocal signalled
        signalled = True
        app.stop()

    async def serve() -> None:
        asyncio.get_running_loop().set_task_factory(create_task_that_cannot_exit)
        await app.serve(until_empty=True)

    run_until_signalled(serve, stop)
    if signalled:
        raise CommandError(_NOT_EMPTY)


def _run_processes(
    spec: str,
    count: int,
    reload: bool,
    until_empty: bool,
    host: str,
    port: int | None,
    log_level: LogLevel | None,
) -> None:
    if reload:  # Python would trust its cached bytecode after two edits in one second.
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    app = load_app(spec)
    _check(app, 1 if until_empty else count)  # Those that run until empty need no trigger.
    start_logging(log_level)
    with tempfile.TemporaryDirectory(prefix="wakeq-ports-") as ports:
        command = own_command("run", spec, log_level=log_level)
        if port is not None:
            command += ["--port", "0", "--port-folder", ports]
        if until_empty:
            command.append("--until-empty")
        restarts = None if until_empty else RESTARTS
        supervisor = Supervisor(command, grace=time_to_stop(app), restarts=restarts)
        if port is not None:
            from wakeq.cli.health import ManyProcesses, start_server

            start_server(ManyProcesses(supervisor, Path(ports)), host, port)
        lifecycle = Lifecycle()
        stop = partial(lifecycle.fail, CommandError(_NOT_EMPTY)) if until_empty else lifecycle.stop
        run_until_signalled(
            lambda: _supervise(supervisor, count, reload, until_empty, lifecycle), stop
        )
    if supervisor.failures:
        raise CommandError(f"{supervisor.failures} of {count} processes failed; work may be left")


def _check(app: Listener, count: int) -> None:
    """Refuse once, before any child starts, what would go wrong in each of them."""
    description = app.describe()
    description.check()
    subscription = getattr(description.read_settings().bus, "subscription", None)
    if count > 1 and subscription and not all(queue.options.poll for queue in description.queues):
        raise CommandError(
            f"Processes that share the subscription {subscription!r} take each other's triggers: "
            "leave out subscription=, or give every handler poll="
        )


async def _supervise(
    supervisor: Supervisor, count: int, reload: bool, until_empty: bool, lifecycle: Lifecycle
) -> None:
    tasks = Tasks(lifecycle.fail)
    supervisor.scale(count)
    if reload:
        tasks.spawn(_restart_on_changes(supervisor, count))
    if until_empty:
        tasks.spawn(_stop_after(supervisor, lifecycle))
    try:
        await lifecycle.wait()
    finally:
        await tasks.cancel()
        await supervisor.close()
    lifecycle.raise_failure()


async def _stop_after(supervisor: Supervisor, lifecycle: Lifecycle) -> None:
    await supervisor.join()
    lifecycle.stop()


async def _restart_on_changes(supervisor: Supervisor, count: int) -> None:
    from watchfiles import PythonFilter, awatch

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    async for changes in awatch(".", watch_filter=PythonFilter(), ignore_permission_denied=True):
        log.info("%s changed; restarting", printable(os.path.relpath(min(changes)[1])))
        await supervisor.close()
        supervisor.scale(count)
