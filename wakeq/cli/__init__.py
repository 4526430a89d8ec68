"""The `wakeq` command: the table of commands, and the entry point.

Only the command that is being run is imported, so that `wakeq --help` waits for none of them.
"""

import contextlib
import gc
import importlib
import io
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from wakeq._import_names import NameTaken, check_import_names

__all__ = ["main"]


class _Command(NamedTuple):
    """`module` has a function with the command's name, or a `typer.Typer` for a group."""

    module: str
    summary: str
    takes_settings: bool = True


_COMMANDS = {
    "demo": _Command(
        "demo", "Watch a listener sleep, wake, drain and sleep again.", takes_settings=False
    ),
    "run": _Command("run", "Run a listener until it is interrupted."),
    "agent": _Command("agent", "Start workers when work arrives, and stop them when idle."),
    "publish": _Command("publish", "Publish JSON, lines of text or whole files."),
    "notify": _Command("publish", "Send a trigger, for work that was stored without one."),
    "peek": _Command("queues", "Show waiting items without consuming them."),
    "scheduled": _Command("queues", "Show items that wait for their time, and the schedule."),
    "pause": _Command("queues", "Make listeners start no more of a queue's items."),
    "resume": _Command("queues", "Let listeners run a paused queue again."),
    "purge": _Command("queues", "Delete a queue's messages and timers, but not its dead letters."),
    "clear-orphans": _Command("queues", "Delete the blobs that a crash or a purge left behind."),
    "top": _Command("top", "Watch depths, dead letters and triggers, live."),
    "ui": _Command("ui", "Serve a dashboard, to see queues and repair them."),
    "doctor": _Command("doctor", "Check settings and rights, and name each failure's fix."),
    "provision": _Command(
        "provision", "Create what create=False needs, and print the least roles."
    ),
    "cost": _Command(
        "cost", "Compare the cost and delay of polling and of triggers.", takes_settings=False
    ),
    "job": _Command("job", "Show a job, wait for it or cancel it."),
    "topics": _Command("topics", "List topics' subscribers and their depths, or remove one."),
    "dead": _Command("dead", "List, show, redrive or purge dead letters."),
}


def main() -> None:
    with _standard_streams(), _reporting_failures():
        check_import_names()
        _load_env_files(sys.argv[1:])
        # No option before the command takes a value, so the first other word is the command.
        chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
        with _importing():
            cli = _build(chosen)
        sys.exit(cli(prog_name="wakeq", standalone_mode=False))


def _load_env_files(words: list[str]) -> None:
    """Libraries read variables such as SSL_CERT_FILE as they are imported, so this comes first."""
    remaining = itertools.takewhile(lambda word: word != "--", words)  # The rest are not options.
    for word in remaining:
        option, equals, value = word.partition("=")
        if (
            option == "--env-file"
            and (path := value if equals else next(remaining, None)) is not None
        ):
            from wakeq.cli.env_file import load_env_file

            load_env_file(Path(path))


def _build(chosen: str | None) -> typer.Typer:
    # Rich's help takes several times as long to appear as the plain one.
    cli = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    cli.callback(invoke_without_command=True)(_wakeq)
    for name, command in _COMMANDS.items():
        if name == chosen:
            _load(cli, name, command)
        else:
            cli.command(name, help=command.summary)(lambda: None)  # It is only ever listed.
    return cli


def _load(cli: typer.Typer, name: str, command: _Command) -> None:
    from wakeq.cli.shared import with_env_file, with_settings

    found = getattr(importlib.import_module(f"wakeq.cli.{command.module}"), name.replace("-", "_"))
    if isinstance(found, typer.Typer):
        cli.add_typer(found, name=name)
    else:
        cli.command(name)(with_settings(found) if command.takes_settings else with_env_file(found))


def _wakeq(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Consume Azure Storage Queues without polling them. To see how, try `wakeq demo`."""
    if version:
        from importlib import metadata

        typer.echo(f"wakeq {metadata.version('wakeq')}")
        raise typer.Exit
    if not context.invoked_subcommand:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Modules last until exit, and searching them for garbage takes a fifth of a command's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _standard_streams() -> Iterator[None]:
    """Put the null device in place of a stream that is closed at the start or broken at the end."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            # It takes the closed stream's number, which the next file or socket would get.
            null = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, mode, errors="backslashreplace", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except OSError:  # Python would try again at exit, complain, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            except ValueError:
                pass  # The application has closed it.


@contextlib.contextmanager
def _reporting_failures() -> Iterator[None]:
    """Turn an expected failure into one line. Anything else keeps its traceback."""
    try:
        yield
    except NameTaken as error:
        sys.exit(f"wakeq: {error}")
    except KeyboardInterrupt:  # Typer does the same, but only once the command has been imported.
        sys.exit(130)
    except typer.Abort:
        sys.exit("wakeq: Stopped; nothing was changed")
    except Exception as error:
        from triggers._runtime.text import printable
        from triggers.errors import Unavailable, WakeqError, hide_secrets

        if isinstance(error, typer.TyperException):
            text, code = f"{error.format_message()} (see --help)", error.exit_code
        elif isinstance(error, Unavailable):
            text, code = f"{str(error).rstrip('.')}. `wakeq doctor` checks the settings", 1
        elif isinstance(error, WakeqError | OSError):
            text, code = str(error), 1
        else:
            raise
        print(f"wakeq: {printable(hide_secrets(text))}", file=sys.stderr)
        sys.exit(code)
