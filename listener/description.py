"""A read-only description of a listener, for the command line, the agent and the test kit."""

from dataclasses import dataclass, field
from typing import Any, Literal

from listener.options import HandlerOptions
from listener.schedules import Cron
from pubsub.queue import Queue
from pubsub.settings import Options, Settings, read_settings
from triggers.errors import ConfigurationError

Status = Literal["starting", "running", "stuck", "stopping"]


@dataclass(frozen=True, slots=True)
class QueueDescription:
    queue: Queue[Any]
    options: HandlerOptions
    output: Queue[Any] | None
    items_per_call: int
    """The size of a batch, or 1."""
    cron: Cron | None = None
    """Its schedule, if it was declared with `app.cron`."""


@dataclass(frozen=True, slots=True)
class Description:
    queues: tuple[QueueDescription, ...]
    """Those that have a handler or an observer."""
    has_work: bool
    shutdown_timeout: float
    subscription: str | None
    arguments: Options = field(repr=False)
    """The settings that were passed in code, which may hold keys."""

    def read_settings(self) -> Settings:
        return read_settings(subscription=self.subscription, **self.arguments)

    def check(self) -> None:
        if not self.has_work:
            raise ConfigurationError("The listener has no queue: add a handler with @app.on(queue)")
