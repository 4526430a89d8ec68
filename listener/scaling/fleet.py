"""The instances behind a target: how many there are, and changes to that which may fail."""

import asyncio
import math

from listener.scaling.governor import Governor, Limits
from listener.scaling.targets import Target
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.text import describe
from triggers.errors import WakeqError

log = get_logger("wakeq.scaling")

_TIMEOUT = 120.0
_RETRY = Backoff(0.5, 30)


class Fleet:
    def __init__(self, target: Target, limits: Limits) -> None:
        self.target, self._limits = target, limits
        self.governor = Governor(limits, 0, -math.inf)
        self._failures = 0

    @property
    def instances(self) -> int:
        """After a failed change, the larger of the two numbers that there may be."""
        return self.governor.instances

    @property
    def staffed(self) -> bool:
        return self.instances > 0

    @property
    def above_reserve(self) -> bool:
        return self.instances > self._limits.minimum

    @property
    def in_doubt(self) -> bool:
        """The last change failed, and may or may not have taken effect."""
        return self._failures > 0

    async def adopt(self) -> None:
        """Take over the instances that are there. Tries until the target answers."""
        while True:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    instances = await self.target.current()
                if type(instances) is not int or instances < 0:
                    raise TypeError(f"current() must give a whole number, not {instances!r}")
            except Exception as error:
                await self._back_off("say how many instances there are", error)
            else:
                self.governor, self._failures = Governor(self._limits, instances, monotonic()), 0
                log.info("The agent has started. Instances: %d", instances)
                return

    async def scale(self, instances: int) -> None:
        """Make one attempt. If it fails, return only when it is time for another."""
        before = self.instances
        self.governor.scaled(max(before, instances), monotonic())
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self.target.scale(instances)
        except Exception as error:
            await self._back_off(f"scale to {instances}", error)
        else:
            self._failures = 0
            self.governor.scaled(instances, monotonic())
            log.info("Scaled to %d", instances)

    async def _back_off(self, what: str, error: Exception) -> None:
        self._failures += 1
        delay = _RETRY.delay(self._failures)
        reason = WakeqError(describe(error))  # Hides any key.
        log.warning("The target could not %s; trying again in %.1f s. %s", what, delay, reason)
        await asyncio.sleep(delay)
