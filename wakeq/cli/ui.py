"""`wakeq ui`: serves the dashboard to this machine alone, at an address that holds a token."""

from typing import TYPE_CHECKING, Annotated

import typer

from triggers._runtime.lifecycle import run_until_signalled
from wakeq.cli import output
from wakeq.cli.shared import (
    AppSpec,
    CommandError,
    LogLevelOption,
    load_app,
    require_store,
    start_logging,
)

if TYPE_CHECKING:
    from listener.app import Listener

Port = Annotated[
    int, typer.Option(min=0, max=65535, help="The dashboard's port; 0 takes a free one.")
]


def ui(
    spec: AppSpec,
    port: Port = 0,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no changes.")] = False,
    subscription: Annotated[
        str | None,
        typer.Option(help="An existing subscription for it alone.  [default: a temporary one]"),
    ] = None,
    log_level: LogLevelOption = None,
) -> None:
    """Serve a dashboard, to see queues and repair them.

    It runs no handler. It listens on 127.0.0.1, and answers only at the address that it prints,
    which holds a random token.
    """
    app = load_app(spec)
    app.describe().check()
    require_store(app.describe().read_settings().storage)
    start_logging(log_level)
    serve_dashboard(app, port, read_only=read_only, subscription=subscription)


def serve_dashboard(
    app: "Listener", port: int, *, read_only: bool = False, subscription: str | None = None
) -> None:
    """Print the address, and serve until a signal comes."""
    try:
        from wakeq.dashboard.server import LocalServer
    except ImportError as error:
        raise CommandError(str(error)) from None
    server = LocalServer(app, port, read_only=read_only, subscription=subscription)
    output.say(f"The dashboard is at {server.url}")
    output.say("Whoever has that address can use it. Press Ctrl-C to stop.")
    run_until_signalled(server.serve, server.stop)
