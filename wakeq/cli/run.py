"""`wakeq run`: serves a listener, in this process or in several."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from wakeq.cli.shared import AppSpec, LogLevel, LogLevelOption, load_app, start_logging


def run(
    spec: AppSpec,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Run this many processes, and restart one that dies."),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file in this folder changes.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65_535, help="Serve /health and /metrics here.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address for --port.")] = "127.0.0.1",
    log_level: LogLevelOption = LogLevel.INFO,
    port_folder: Annotated[Path | None, typer.Option(hidden=True)] = None,
    retire_signal: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a listener until it is interrupted.

    SIGINT or SIGTERM lets running handlers finish; a second signal exits at once.
    """
    if processes or reload:
        from wakeq.cli.processes import run_processes

        return run_processes(spec, processes or 1, reload, host, port, log_level)
    app = load_app(spec)
    start_logging(log_level)
    if retire_signal:
        signal.signal(retire_signal, lambda *_: app.retire())
    if port is not None:
        from wakeq.cli.endpoints import OneProcess, serve_endpoints

        serve_endpoints(OneProcess(app), host, port, port_folder)
    try:
        return app.run()
    except OSError as error:  # Not one of ours, so its traceback must not be cut to a line.
        raise RuntimeError("the listener failed; the cause is above") from error
