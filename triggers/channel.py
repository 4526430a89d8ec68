"""Sends events over one connection to a bus."""

import asyncio
import math
import os

from pydantic import BaseModel

from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers.bus import Bus
from triggers.errors import Throttled, Unavailable, WakeqError
from triggers.events import encode_event, subject_of

log = get_logger("wakeq.bus")

RESEND = Backoff(0.1, 1)  # Service Bus gives new credits each second.
_COST_KNOWN_FOR = 900.0


class Channel:
    """Encodes events, with a random id for their sender, and sends them."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.sender = os.urandom(8).hex()
        self.is_costly = False
        """The bus has said that sends should be few, or has throttled one."""
        self._cost_known_until = -math.inf

    @property
    def cost_is_stale(self) -> bool:
        return monotonic() >= self._cost_known_until

    async def check_cost(self) -> None:
        """Bring `is_costly` up to date, if it is stale."""
        if self.cost_is_stale:
            self._cost_known_until = until = monotonic() + _COST_KNOWN_FOR
            is_costly = await self.bus.is_costly()
            if self._cost_known_until == until:  # Otherwise a send was throttled meanwhile.
                self.is_costly = is_costly

    async def open(self) -> None:
        """Connect ahead of the first send, so that it is quick."""
        try:
            await self.bus.open()
        except WakeqError as error:
            log.debug("The bus is not ready; the first send will try again: %s", error)

    async def send(self, event: BaseModel, attempts: int = 1) -> None:
        body = encode_event(event, self.sender)
        for attempt in range(1, attempts + 1):
            try:
                return await self.bus.send(subject_of(event), body)
            except Unavailable as error:
                if isinstance(error, Throttled):
                    self.is_costly, self._cost_known_until = True, monotonic() + _COST_KNOWN_FOR
                if attempt == attempts:
                    raise
            await asyncio.sleep(RESEND.delay(attempt))
        return None
