"""`wakeq top`."""

from typing import Annotated

import typer

from wakeq.cli.shared import AsJson, Failure, load_app, named_queue, require_store


def top(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="QUEUE|MODULE:APP",
            help="What to show.  [default: each queue that gets a trigger]",
        ),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Count now, print and exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Watch depths, dead letters and triggers, live.

    It follows the bus, so watching empty queues costs no storage requests. When piped, it prints
    again at each change.
    """
    import asyncio

    from pubsub.settings import read_settings
    from triggers._runtime.lifecycle import run_until_signalled
    from wakeq.cli.board import Board

    specs = [name for name in names or () if ":" in name or name.endswith(".py")]
    apps = list(map(load_app, specs))
    queues = [named_queue(name).name for name in names or () if name not in specs]
    queues += [listener.queue.name for app in apps for listener in app.queues]
    options = apps[0]._options.copy() if apps else {}
    options["create"] = True  # An application's own subscription must keep its triggers.
    if once:
        options["bus"] = "none"
    settings = read_settings(**options)
    if not (queues or settings.bus):
        raise Failure("Name the queues: with --once, or with no bus, no trigger can name them")
    board = Board(settings, queues, as_json=as_json)
    if once:
        require_store(settings.storage)
        asyncio.run(board.show_once())
    else:
        run_until_signalled(board.show_live, board.stop)
