"""What the commands share: settings, queues by name, logging, and loading `worker:app`."""

import contextlib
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
from pubsub.stores.sqlite.database import FILE_NAME
from pubsub.topics import Subscriber, Topic
from triggers.errors import WakeqError
from wakeq._import_names import check_import_names
from wakeq.cli import output

if TYPE_CHECKING:
    from listener.app import Listener
    from pubsub.admin import Scheduled

_SETTINGS = {
    "storage": "A connection string, an account URL or a folder.",
    "bus": "A connection string, a namespace host, a folder or none.",
    "topic": "The Service Bus topic that carries triggers.",
    "records": "none, to do without timers, pauses, topics and jobs.",
}
_flags_given: list[str] = []
_NO_LOGGING = logging.NullHandler()
"""Keeps warnings off standard error, until a command calls `start_logging`."""

FIRST_ANSWER = 2
"""Seconds of retries for a command's first request, which most often fails for a wrong address."""


class CommandError(WakeqError):
    """An expected failure: one line on standard error, and exit code 1."""


class Format(StrEnum):
    WAKEQ = "wakeq"
    JSON = "json"
    BASE64 = "base64"
    TEXT = "text"
    BYTES = "bytes"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


AppSpec = Annotated[
    str, typer.Argument(metavar="MODULE:APP", help="The module and its Listener, as worker:app.")
]
QueueName = Annotated[
    str, typer.Argument(metavar="QUEUE", help="A queue's name, or TOPIC/SUBSCRIBER.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
LogLevelOption = Annotated[
    LogLevel | None, typer.Option(case_sensitive=False, help="The least to log.  [default: info]")
]


def with_env_file(command: Callable[..., None]) -> Callable[..., None]:
    """Accept --env-file, and list it in the help. `main` has already loaded the files."""

    @functools.wraps(command)
    def configured(*, env_file: list[str] | None, **arguments: Any) -> None:
        command(**arguments)

    option = typer.Option(metavar="FILE", help="Set the variables in this file; repeat for more.")
    return _with_options(configured, {"env_file": Annotated[list[str] | None, option]})


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add --env-file, and an option for each setting, which sets its variable after that."""

    @functools.wraps(command)
    def configured(**arguments: Any) -> None:
        for library in ("wakeq", "azure"):
            logging.getLogger(library).addHandler(_NO_LOGGING)
        for name in _SETTINGS:
            if (value := arguments.pop(name)) is not None:
                os.environ[f"WAKEQ_{name.upper()}"] = value
                _flags_given.append(name)
        command(**arguments)

    options: dict[str, object] = {
        name: Annotated[str | None, typer.Option(help=f"{what}  [default: $WAKEQ_{name.upper()}]")]
        for name, what in _SETTINGS.items()
    }
    return with_env_file(_with_options(configured, options))


def _with_options(wrapper: Callable[..., None], options: dict[str, object]) -> Callable[..., None]:
    """Show Typer these options beside those of the wrapped command."""
    own = inspect.signature(wrapper, eval_str=True).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in options.items()
    ]
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return wrapper


def flag_value(setting: str) -> str | None:
    """The value of an option such as --topic, if it was given."""
    return os.environ[f"WAKEQ_{setting.upper()}"] if setting in _flags_given else None


def named_queue(name: str, *, shards: int = 1, format: Format = Format.WAKEQ) -> Queue[Any]:
    """The queue, or for `orders/billing` the subscriber.

    Its items are JSON text, untouched, unless its format is text or bytes.
    """
    topic, slash, subscriber = name.partition("/")
    if slash and format is not Format.WAKEQ:
        raise typer.BadParameter("a subscriber has only the default --format")
    try:
        if slash:
            return Topic(topic, RawJson).subscriber(subscriber, shards=shards)
        return Queue(name, RawJson, shards=shards, format=format.value)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def label(queue: Queue[Any]) -> str:
    """The name that commands take and print."""
    if isinstance(queue, Subscriber):
        return f"{queue.topic.name}/{queue.subscriber_name}"
    return queue.name


def no_queue(name: str) -> CommandError:
    if "/" in name:
        return CommandError(f"There is no subscriber {name!r}; `wakeq topics` lists them")
    return CommandError(f"There is no queue {name!r}; check its name and WAKEQ_STORAGE")


def require_scheduled(name: str, scheduled: "Scheduled | None") -> None:
    """For a queue that storage lacks: until its first timer fires, it may have only records."""
    if not (scheduled and (scheduled.items or scheduled.schedule)):
        raise no_queue(name)


def require_store(storage: Storage) -> None:
    """Refuse a folder that has no store, since opening a mistyped one would create it."""
    if isinstance(storage, FolderStorage) and not (storage.folder / FILE_NAME).exists():
        raise CommandError(f"There are no queues in {storage.folder}; check WAKEQ_STORAGE")


def report(as_json: bool, sentence: str, **facts: object) -> None:
    """Say what was done. If nobody reads that, it was still done, so it is no failure."""
    with contextlib.suppress(BrokenPipeError):
        if as_json:
            output.print_json(facts)
        else:
            output.say(sentence)


def confirm(question: str, yes: bool) -> None:
    if not yes:
        if not sys.stdin.isatty():
            raise CommandError(f"{question} There is no terminal to ask on: pass --yes")
        typer.confirm(question, abort=True, err=True)


def start_logging(level: LogLevel | None) -> None:
    """Log to standard error, unless the application has set up logging of its own."""
    logging.basicConfig(
        level=max(logging.INFO, logging.getLevelNamesMapping()[(level or LogLevel.INFO).name]),
        format="%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s",
    )
    ours = logging.getLogger("wakeq")
    ours.setLevel(level.name if level else ours.level or logging.INFO)
    # If a start-up hook takes the root's handlers away, Python then still prints warnings.
    ours.removeHandler(_NO_LOGGING)
    logging.getLogger("azure").setLevel(logging.ERROR)


def own_command(*arguments: str, log_level: LogLevel | None = None) -> list[str]:
    """`wakeq ARGUMENTS`, for a child process. -P keeps the current folder from hiding wakeq."""
    options = ["--log-level", log_level] if log_level else []
    return [sys.executable, "-P", "-m", "wakeq", *arguments, *options]


def time_to_stop(app: "Listener") -> float:
    """Seconds to wait before a kill. A listener's hooks still run after its `shutdown_timeout`."""
    return app.describe().shutdown_timeout + 15


def import_from_current_folder() -> None:
    check_import_names([os.getcwd()])
    sys.path.insert(0, os.getcwd())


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
    import_from_current_folder()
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
