"""`wakeq agent`: scales worker processes from zero."""

import pkgutil
import signal
from typing import Annotated, Any

import typer

from listener import scaling
from wakeq.cli.shared import (
    AppSpec,
    CommandError,
    LogLevelOption,
    load_app,
    own_command,
    start_logging,
    time_to_stop,
)


def _function(help: str) -> Any:
    return typer.Option(metavar="MODULE:NAME", help=help)


def _seconds(help: str) -> Any:
    return typer.Option(metavar="SECONDS", min=0, help=help)


def agent(
    spec: AppSpec,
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
    log_level: LogLevelOption = None,
) -> None:
    """Start workers when work arrives, and stop them when idle.

    Workers are local processes, unless --kubernetes or --callback is given.
    """
    if kubernetes is not None and callback is not None:
        raise typer.BadParameter("give --kubernetes or --callback, not both")
    if current and not callback:
        raise typer.BadParameter("--current needs --callback")
    if policy and (threshold, max_wait, drain_time) != (1, 60, 10):
        raise typer.BadParameter("--policy replaces --threshold, --max-wait and --drain-time")
    app = load_app(spec)
    target: scaling.Target
    if kubernetes is not None:
        target = scaling.KubernetesDeployment(kubernetes)
    elif callback is not None:
        target = scaling.Callback(_load(callback), _load(current) if current else None)
    else:
        retire = int(getattr(signal, "SIGUSR2", 0))  # Windows has none.
        command = own_command("run", spec, f"--retire-signal={retire}", log_level=log_level)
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


def _load(spec: str) -> Any:
    try:
        found = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        raise CommandError(f"{spec!r} cannot be loaded as module:name: {error}") from None
    if not callable(found):
        raise CommandError(f"{spec!r} is not a function: name one as module:name")
    return found
