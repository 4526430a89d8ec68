"""`wakeq agent`: scales worker processes from zero."""

import pkgutil
import shutil
import signal
import sys
from typing import Annotated, Any

import typer

from listener import Listener, scaling
from wakeq.cli.shared import (
    CommandError,
    LogLevelOption,
    import_from_current_folder,
    load_app,
    named_queue,
    own_command,
    start_logging,
    time_to_stop,
)

_GRACE = 40


def _function(help: str) -> Any:
    return typer.Option(metavar="MODULE:NAME", help=help)


def _seconds(help: str) -> Any:
    return typer.Option(metavar="SECONDS", min=0, help=help)


def agent(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODULE:APP | -- COMMAND",
            help="The listener, as worker:app; or, with --queue, the command of one instance.",
        ),
    ] = None,
    maximum: Annotated[int, typer.Option("--max", min=1, help="The most instances.")] = 20,
    minimum: Annotated[int, typer.Option("--min", min=0, help="Instances kept warm.")] = 0,
    cooldown: Annotated[float, _seconds("How long an unneeded instance is kept.")] = 60,
    threshold: Annotated[
        int, typer.Option(min=1, help="Items that must be waiting before the first one starts.")
    ] = 1,
    max_wait: Annotated[float, _seconds("The longest that work waits for the threshold.")] = 60,
    drain_time: Annotated[float, _seconds("Add instances to clear a backlog this soon.")] = 10,
    max_hold: Annotated[
        float | None,
        _seconds("Scale in this long after the cooldown even if work may be running."),
    ] = None,
    policy: Annotated[
        str | None, _function("A function from a Backlog to a number of instances.")
    ] = None,
    kubernetes: Annotated[
        str | None, typer.Option(metavar="[NAMESPACE/]NAME", help="Scale this Deployment.")
    ] = None,
    callback: Annotated[str | None, _function("Scale by calling this with a number.")] = None,
    current: Annotated[
        str | None, _function("With --callback: says how many instances there are at the start.")
    ] = None,
    subscription: Annotated[
        str | None, typer.Option(help="A Service Bus subscription for the agent alone.")
    ] = None,
    queues: Annotated[
        list[str] | None,
        typer.Option("--queue", help="A queue or TOPIC/SUBSCRIBER to watch; repeat for more."),
    ] = None,
    slots: Annotated[
        int | None,
        typer.Option(
            min=1, help="With --queue: items that an instance runs at once.  [default: 1]"
        ),
    ] = None,
    poll: Annotated[
        float | None, _seconds("With --queue: also look this often, for work with no trigger.")
    ] = None,
    no_create: Annotated[
        bool, typer.Option("--no-create", help="With --queue: make no management call.")
    ] = False,
    grace: Annotated[
        float | None,
        _seconds(f"With a command: its time to end when the agent stops.  [default: {_GRACE}]"),
    ] = None,
    log_level: LogLevelOption = None,
) -> None:
    """Start workers when work arrives, and stop them when idle.

    Workers are local processes, unless --kubernetes or --callback is given. To scale a program
    that has no Listener: wakeq agent --queue a --queue b --slots 8 -- celery -A proj worker
    """
    if kubernetes is not None and callback is not None:
        raise typer.BadParameter("give --kubernetes or --callback, not both")
    if current and not callback:
        raise typer.BadParameter("--current needs --callback")
    if policy and (threshold, max_wait, drain_time) != (1, 60, 10):
        raise typer.BadParameter("--policy replaces --threshold, --max-wait and --drain-time")
    words, is_local = words or [], kubernetes is None and callback is None
    if grace is not None and not (queues and is_local):
        raise typer.BadParameter("--grace is for the command that goes with --queue")
    if queues:
        if bool(words) != is_local:
            raise typer.BadParameter(
                "--queue takes no app, and one of --kubernetes, --callback and a command after --"
            )
        app = _app_for(queues, slots or 1, poll, create=not no_create)
    elif len(words) != 1:
        raise typer.BadParameter("name one listener, as worker:app; a command needs --queue")
    elif slots or poll is not None or no_create:
        raise typer.BadParameter("--slots, --poll and --no-create need --queue: an app has its own")
    else:
        app = load_app(words[0])
    target: scaling.Target
    if kubernetes is not None:
        target = scaling.KubernetesDeployment(kubernetes)
    elif callback is not None:
        target = scaling.Callback(_load(callback), _load(current) if current else None)
    elif queues:
        target = _copies_of(words, _GRACE if grace is None else grace)
    else:
        retire = int(getattr(signal, "SIGUSR2", 0))  # Windows has none.
        command = own_command("run", words[0], f"--retire-signal={retire}", log_level=log_level)
        target = scaling.LocalProcesses(command, grace=time_to_stop(app), retire_signal=retire)
    chosen = _load(policy) if policy else None
    try:
        scaler = scaling.Agent(
            app,
            target,
            maximum=maximum,
            minimum=minimum,
            cooldown=cooldown,
            max_hold=max_hold,
            policy=chosen
            or scaling.DrainPolicy(threshold=threshold, max_wait=max_wait, drain_time=drain_time),
            subscription=subscription,
        )
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    start_logging(log_level)
    scaler.run()


def _app_for(names: list[str], slots: int, poll: float | None, *, create: bool) -> Listener:
    """A listener that only describes these queues. The agent never runs a handler."""
    app = Listener(create=create)
    try:
        for queue in {queue.name: queue for queue in map(named_queue, names)}.values():
            app.on(queue, concurrency=slots, poll=poll)(lambda item: None)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return app


def _copies_of(command: list[str], grace: float) -> scaling.LocalProcesses:
    if not shutil.which(command[0]):
        raise CommandError(
            f"There is no program {command[0]!r} to run. The command goes through no shell: "
            "give its words one by one after --, and no app"
        )
    # A copy may be running an item whose message it has deleted, as Celery does by default, so
    # scaling in never kills one. It may also end at once on SIGTERM, so none is stopped under load.
    stop = None if sys.platform == "win32" else signal.SIGTERM
    try:
        target = scaling.LocalProcesses(command, grace=grace, retire_signal=stop)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    target.retires = False
    return target


def _load(spec: str) -> Any:
    import_from_current_folder()
    try:
        found = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        raise CommandError(f"{spec!r} cannot be loaded as module:name: {error}") from None
    if not callable(found):
        raise CommandError(f"{spec!r} is not a function: name one as module:name")
    return found
