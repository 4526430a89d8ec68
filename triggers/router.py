"""Holds a process's subscription, and passes each trigger to the watcher of its queue."""

from collections.abc import Callable

from pydantic import BaseModel

from triggers._runtime.tasks import Tasks
from triggers.audience import ObserverSet
from triggers.bus import Bus
from triggers.channel import Reception
from triggers.events import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, queue_subject

WakeEvent = CloudQueueWorkDetectedTriggerEvent | LinkUp | LinkDown


class TriggerRouter:
    def __init__(
        self, bus: Bus | None, observers: ObserverSet, on_error: Callable[[BaseException], None]
    ) -> None:
        self._lines: dict[str, Callable[[WakeEvent], None]] = {}
        self._tasks = Tasks(on_error)
        self._reception = bus and Reception(bus, observers, self._lines.keys, self._route)

    def route(self, account: str, queue: str, hear: Callable[[WakeEvent], None]) -> None:
        self._lines[queue_subject(account, queue)] = hear
        if self._reception:
            self._reception.refresh()
            if self._reception.is_current():
                hear(LinkUp())

    def start(self) -> None:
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
