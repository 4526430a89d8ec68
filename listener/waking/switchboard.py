"""Holds a process's subscription, and passes each trigger to the lookout of its queue."""

from collections.abc import Callable

from pydantic import BaseModel

from pubsub.connection import Connection
from triggers.audience import Audience
from triggers.channel import Reception
from triggers.events import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, queue_subject
from triggers.runtime.tasks import Tasks

Heard = CloudQueueWorkDetectedTriggerEvent | LinkUp | LinkDown


class Switchboard:
    def __init__(
        self, connection: Connection, audience: Audience, fail: Callable[[BaseException], None]
    ) -> None:
        self._account = connection.settings.storage.account
        self._lines: dict[str, Callable[[Heard], None]] = {}
        self._tasks = Tasks(fail)
        self._reception = connection.channel and Reception(
            connection.channel.bus, audience, self._lines.keys, self._route
        )

    def connect(self, queue: str, hear: Callable[[Heard], None]) -> None:
        self._lines[queue_subject(self._account, queue)] = hear
        if self._reception:
            self._reception.refresh()
            if self._reception.is_current():
                hear(LinkUp())

    def open(self) -> None:
        if self._reception:
            self._tasks.spawn(self._reception.run())

    async def close(self) -> None:
        await self._tasks.cancel()

    def _route(self, event: BaseModel) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            if hear := self._lines.get(queue_subject(event.storage_account, event.queue_name)):
                hear(event)
        elif isinstance(event, LinkUp | LinkDown):
            for hear in self._lines.values():
                hear(event)
