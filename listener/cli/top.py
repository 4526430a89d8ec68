"""`wakeq top`."""

from typing import Annotated

import typer

from listener.cli.shared import AsJson, Failure, load_app, named_queue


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
    from listener.cli.board import Board
    from listener.signals import run_until_signalled
    from pubsub.settings import read_settings

    apps = [load_app(name) for name in names or () if ":" in name]
    queues = [named_queue(name).name for name in names or () if ":" not in name]
    queues += [listener.queue.name for app in apps for listener in app.queues]
    options = apps[0]._options.copy() if apps else {}
    options["create"] = True  # An application's own subscription must keep its triggers.
    if once:
        options["bus"] = "none"
    settings = read_settings(**options)
    if not (queues or settings.bus):
        raise Failure("Name the queues: with --once, or with no bus, no trigger can name them")
    board = Board(settings, queues, as_json=as_json)
    run_until_signalled(board.show_once if once else board.show_live, board.stop)
