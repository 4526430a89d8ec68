"""What the commands share: settings, queues by name, logging, and loading `worker:app`."""

import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pubsub.codec import RawJson
from pubsub.queue import Queue
from pubsub.stores.base import Storage
from pubsub.stores.embedded import FolderStorage
from triggers.errors import WakeqError
from wakeq._import_names import check_import_names
from wakeq.cli import output

if TYPE_CHECKING:
    from listener.app import Listener

_SETTINGS = {
    "storage": "A connection string, an account URL or a folder.",
    "bus": "A connection string, a namespace host, a folder or none.",
    "topic": "The topic that carries triggers.",
}
_flags_given: list[str] = []

FIRST_ANSWER = 2
"""Seconds of retries for a command's first request, which most often fails for a wrong address."""


class CommandError(WakeqError):
    """An expected failure: one line on standard error, and exit code 1."""


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


AppSpec = Annotated[
    str, typer.Argument(metavar="MODULE:APP", help="The module and its Listener, as worker:app.")
]
QueueName = Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
LogLevelOption = Annotated[LogLevel, typer.Option(case_sensitive=False, help="The least to log.")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add --storage, --bus and --topic. They set the variables, so child processes get them too."""

    @functools.wraps(command)
    def configured(**arguments: Any) -> None:
        # Keep warnings off standard error, unless the command calls `start_logging`.
        for library in ("wakeq", "azure"):
            logging.getLogger(library).addHandler(logging.NullHandler())
        for name in _SETTINGS:
            if (value := arguments.pop(name)) is not None:
                os.environ[f"WAKEQ_{name.upper()}"] = value
                _flags_given.append(name)
        command(**arguments)

    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(None, help=f"{meaning}  [default: $WAKEQ_{name.upper()}]"),
            annotation=str | None,
        )
        for name, meaning in _SETTINGS.items()
    ]
    own = inspect.signature(command, eval_str=True).parameters.values()
    configured.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return configured


def named_queue(name: str, **options: Any) -> Queue[Any]:
    """A queue whose items are JSON text, untouched."""
    try:
        return Queue(name, RawJson, **options)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def no_queue(name: str) -> CommandError:
    return CommandError(f"There is no queue {name!r}; check its name and WAKEQ_STORAGE")


def require_store(storage: Storage) -> None:
    """Refuse a folder that has no store, since opening a mistyped one would create it."""
    from pubsub.stores.sqlite.database import FILE_NAME

    if isinstance(storage, FolderStorage) and not (storage.folder / FILE_NAME).exists():
        raise CommandError(f"There are no queues in {storage.folder}; check WAKEQ_STORAGE")


def report(as_json: bool, sentence: str, **facts: object) -> None:
    if as_json:
        output.print_json(facts)
    else:
        output.say(sentence)


def confirm(question: str, yes: bool) -> None:
    if not yes:
        if not sys.stdin.isatty():
            raise CommandError(f"{question} There is no terminal to ask on: pass --yes")
        typer.confirm(question, abort=True, err=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def start_logging(level: LogLevel = LogLevel.INFO) -> None:
    """Log to standard error, unless the application has set up logging of its own."""
    logging.basicConfig(
        level=max(logging.INFO, logging.getLevelNamesMapping()[level.name]),
        format="%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s",
    )
    logging.getLogger("wakeq").setLevel(level.name)
    logging.getLogger("azure").setLevel(logging.ERROR)


def own_command(*arguments: str) -> list[str]:
    """`wakeq ARGUMENTS`, for a child process. -P keeps the current folder from hiding wakeq."""
    return [sys.executable, "-P", "-m", "wakeq", *arguments]


def time_to_stop(app: "Listener") -> float:
    """Seconds to wait before a kill. A listener's hooks still run after its `shutdown_timeout`."""
    return app.describe().shutdown_timeout + 15


def load_app(spec: str) -> "Listener":
    """Import `worker:app` from the current folder. The module's own errors keep their traceback."""
    from listener.app import Listener  # Commands that load no app start faster without it.

    source, colon, attribute = spec.partition(":")
    name = source.removesuffix(".py").removeprefix("./").replace("/", ".").replace("\\", ".")
    attribute = attribute if colon else "app"
    if not all(name.split(".")) or not attribute.isidentifier():
        raise CommandError(
            f"{spec!r} names no listener: give a module and a variable, as in worker:app"
        )
    check_import_names([os.getcwd()])
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise CommandError(f"There is no module {name!r} here or on Python's path") from None
        raise ImportError(f"module {name!r} failed to load; the cause is above") from error
    app = getattr(module, attribute, None)
    if not isinstance(app, Listener):
        found = [key for key, value in vars(module).items() if isinstance(value, Listener)]
        hint = f"try {name}:{found[0]}" if found else f"add `{attribute} = Listener()` to it"
        raise CommandError(f"Module {name!r} has no Listener named {attribute!r}: {hint}")
    for setting in _flags_given:
        if app.describe().arguments.get(setting) is not None:
            raise CommandError(f"{spec} passes {setting}= in its code, so --{setting} cannot apply")
    return app
