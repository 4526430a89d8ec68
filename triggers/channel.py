"""Sends events over one connection to a bus."""

import asyncio
import os

from pydantic import BaseModel

from triggers._runtime.backoff import Backoff
from triggers._runtime.log import get_logger
from triggers.bus import Bus
from triggers.errors import Unavailable, WakeqError
from triggers.events import encode_event, subject_of

log = get_logger("wakeq.bus")

RESEND = Backoff(0.1, 2)


class Channel:
    """Encodes events, with a random id for their sender, and sends them."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.sender = os.urandom(8).hex()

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
            except Unavailable:
                if attempt == attempts:
                    raise
            await asyncio.sleep(RESEND.delay(attempt))
        return None
