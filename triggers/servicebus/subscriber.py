"""Holds one subscription: makes it, receives from it, proves the link, and removes it."""

import asyncio
import contextlib
import os
from collections.abc import Collection
from typing import NoReturn

from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers._runtime.text import describe
from triggers.bus import Receiver
from triggers.errors import ConfigurationError, Throttled
from triggers.servicebus.address import ServiceBusAddress
from triggers.servicebus.deadline import within
from triggers.servicebus.entities import Entities
from triggers.servicebus.faults import Missing, Refused, translate
from triggers.servicebus.links import ReceiveLink

log = get_logger("wakeq.bus")

_DOUBTED_REFUSALS = 2  # Each may only mean that the subscription was deleted.
_STEADY = 1.0  # A link that lasted this many seconds was no failed attempt.


class Subscriber:
    """Every link ends in a link-down, and a link-up follows only a new attach behind filters."""

    def __init__(
        self, address: ServiceBusAddress, subjects: Collection[str] | None, receiver: Receiver
    ) -> None:
        if not address.create and not address.subscription:
            raise ConfigurationError(
                "With create=False wakeq makes no subscription, so listening needs subscription= "
                f"to name one on the topic {address.topic!r}, made beforehand for this process"
            )
        self._address, self._timing, self._receiver = address, address.timing, receiver
        self._subjects = None if subjects is None else frozenset(subjects)
        self._name = address.subscription or f"wakeq-{os.urandom(16).hex()}"
        self._needs_making = address.create
        self._has_worked = False
        self._up_since: float | None = None
        self._sweeping = Tasks()

    async def run(self) -> NoReturn:
        try:
            await self._stay_subscribed()
        finally:
            await self._sweeping.cancel()
            if not self._address.subscription:
                with contextlib.suppress(Exception):  # It also deletes itself.
                    await within(self._timing.goodbye, self._remove())

    async def _stay_subscribed(self) -> NoReturn:
        failures = refusals = 0
        while True:
            self._up_since = None
            try:
                await self._hold_link()
            except Exception as error:
                fault = translate(error, self._address, has_worked=self._has_worked)
            refusals = refusals + 1 if isinstance(fault, Refused) and self._up_since is None else 0
            curable = isinstance(fault, Missing) or 0 < refusals <= _DOUBTED_REFUSALS
            if curable and self._address.create:
                self._needs_making = True
            elif isinstance(fault, ConfigurationError) and self._up_since is None:
                raise fault
            self._receiver.on_link_down(str(fault))
            if not isinstance(fault, Throttled):
                self._start_sweeping()  # The topic may have no room for another subscription.
            if self._up_since is not None and monotonic() - self._up_since > _STEADY:
                failures = 0
            failures += 1
            await asyncio.sleep(self._timing.reconnect.delay(failures))

    async def _hold_link(self) -> NoReturn:
        patience = self._timing.answer
        if self._needs_making:
            await within(patience * (3 + len(self._subjects or ())), self._make())
            self._needs_making = False
        link = ReceiveLink(self._address, self._name, self._timing.quiet)
        try:
            await within(patience, link.open())
            self._has_worked, self._up_since = True, monotonic()
            self._receiver.on_link_up()
            self._start_sweeping()
            while True:
                heard = await within(self._timing.quiet + patience, link.receive())
                if heard is None:
                    await within(patience, link.prove_alive())
                elif self._subjects is None or heard[0] in self._subjects:
                    # A subscription that is new, or the user's own, may let in more.
                    self._receiver.on_message(heard[1])
        finally:
            await link.close()

    def _entities(self) -> Entities:
        return Entities(self._address, self._timing.answer)

    async def _make(self) -> None:
        async with self._entities() as entities:
            temporary = not self._address.subscription
            await entities.ensure_subscription(self._name, self._subjects, exactly=temporary)

    async def _remove(self) -> None:
        async with self._entities() as entities:
            await entities.remove(self._name)

    def _start_sweeping(self) -> None:
        if self._address.create and not self._sweeping:
            self._sweeping.spawn(self._sweep_now_and_then())

    async def _sweep_now_and_then(self) -> NoReturn:
        while True:
            try:
                await within(self._timing.sweep_every, self._sweep())
            except Exception as error:
                log.debug("Could not look for dead subscriptions: %s", describe(error))
            await asyncio.sleep(self._timing.sweep_every)

    async def _sweep(self) -> None:
        async with self._entities() as entities:
            await entities.remove_dead()
