"""Sends to the topic over one link, which it opens and replaces as needed."""

import asyncio
import os
from datetime import timedelta

from azure.servicebus import ServiceBusMessage

from triggers.bus import TRIGGER_LIFE
from triggers.errors import Throttled, Unavailable, WakeqError
from triggers.servicebus.address import ServiceBusAddress
from triggers.servicebus.deadline import within
from triggers.servicebus.entities import Entities
from triggers.servicebus.faults import Missing, Refused, translate
from triggers.servicebus.links import SendLink


class Sender:
    """Makes a management call only when the topic is missing, so the right to send is enough."""

    def __init__(self, address: ServiceBusAddress) -> None:
        self._address, self._timing = address, address.timing
        self._turn = asyncio.Lock()  # The SDK's sender serves one task at a time.
        self._link: SendLink | None = None
        self._has_worked = False
        self._closings = 0

    async def open(self) -> None:
        await self._in_time(None)

    async def send(self, subject: str, body: bytes) -> None:
        life = timedelta(seconds=TRIGGER_LIFE)
        unique = os.urandom(16).hex()  # A topic that detects duplicates drops a reused id.
        await self._in_time(
            ServiceBusMessage(body, subject=subject, message_id=unique, time_to_live=life)
        )

    async def close(self) -> None:
        self._closings += 1
        await self._drop_link()

    async def _drop_link(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def _in_time(self, message: ServiceBusMessage | None) -> None:
        try:
            await within(self._timing.send, self._take_turn(message, self._closings))
        except Exception as error:
            fault = self._translate(error)
            if isinstance(fault, Missing) and self._address.create:
                fault = Unavailable(str(fault))  # Deleted just now, or still being created.
            raise fault from None

    async def _take_turn(self, message: ServiceBusMessage | None, closings: int) -> None:
        async with self._turn:
            if self._link and (message is None or await self._sent_on_old_link(message)):
                return
            if closings == self._closings:
                self._link = await self._connect()
            if closings != self._closings:  # Closed meanwhile, so nobody would close a new link.
                await self._drop_link()
            if message:
                await self._send(message)

    async def _sent_on_old_link(self, message: ServiceBusMessage) -> bool:
        """The service closes idle links, and nobody reads this one to hear of it."""
        try:
            await within(self._timing.old_link, self._send(message))
        except Throttled:
            raise
        except Exception:
            return False
        return True

    async def _send(self, message: ServiceBusMessage) -> None:
        if not (link := self._link):
            raise Unavailable("The connection to the bus was closed")
        try:
            await link.send(message)
        except BaseException as error:
            if isinstance(error, Exception) and link.is_open():
                fault = self._translate(error)
                if isinstance(fault, Throttled):
                    raise fault from None  # A new connection would only add to the load.
            await self._drop_link()
            raise

    async def _connect(self) -> SendLink:
        try:
            return await self._attach()
        except Refused:
            if not self._address.create:
                raise
        async with Entities(self._address, self._timing.answer) as entities:
            await entities.ensure_topic()
        return await self._attach()

    async def _attach(self) -> SendLink:
        link = SendLink(self._address)
        try:
            await link.open()
        except BaseException as error:
            await link.close()
            if isinstance(error, Exception):
                raise self._translate(error) from None
            raise
        self._has_worked = True
        return link

    def _translate(self, error: Exception) -> WakeqError:
        return translate(error, self._address, has_worked=self._has_worked)
