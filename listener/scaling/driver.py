"""Asks a target for a number of instances, and tries again with backoff if that fails."""

import asyncio
import math

from listener.scaling.limiter import Limits, ScaleLimiter
from listener.scaling.targets import Target
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.text import describe
from triggers._runtime.user_code import UserCode
from triggers.errors import WakeqError

log = get_logger("wakeq.scaling")

_TIMEOUT = 120.0
_RETRY = Backoff(0.5, 30)


class TargetDriver:
    def __init__(self, target: Target, limits: Limits, user_code: UserCode) -> None:
        self._target, self._limits, self._user_code = target, limits, user_code
        self.limiter = ScaleLimiter(limits, 0, -math.inf)
        self._failures = 0

    @property
    def instances(self) -> int:
        """After a failed change, the larger of the two numbers that there may be."""
        return self.limiter.instances

    @property
    def has_instances(self) -> bool:
        return self.instances > 0

    @property
    def above_minimum(self) -> bool:
        return self.instances > self._limits.minimum

    @property
    def unconfirmed(self) -> bool:
        """Whether the last change failed, so that it may or may not have taken effect."""
        return self._failures > 0

    async def adopt(self) -> None:
        """Take over the instances that are there. Tries until the target answers."""
        while True:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    instances = await self._user_code.call(self._target.current)
                if type(instances) is not int or instances < 0:
                    raise TypeError(f"current() must give a whole number, not {instances!r}")
            except Exception as error:
                await self._back_off("say how many instances there are", error)
            else:
                self.limiter, self._failures = ScaleLimiter(self._limits, instances, monotonic()), 0
                log.info("The agent has started. Instances: %d", instances)
                return

    async def scale(self, instances: int) -> None:
        """Make one attempt. If it fails, return only when it is time for another."""
        before = self.instances
        self.limiter.scaled(max(before, instances), monotonic())
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._user_code.call(self._target.scale, instances)
        except Exception as error:
            await self._back_off(f"scale to {instances}", error)
        else:
            self._failures = 0
            self.limiter.scaled(instances, monotonic())
            log.info("Scaled to %d", instances)

    def cpu(self) -> float | None:
        return self._user_code.call_now(self._target.cpu)

    async def close(self) -> None:
        await self._user_code.call(self._target.close)

    async def _back_off(self, what: str, error: Exception) -> None:
        self._failures += 1
        delay = _RETRY.delay(self._failures)
        reason = WakeqError(describe(error))  # WakeqError hides any key in the text.
        log.warning("The target could not %s; trying again in %.1f s. %s", what, delay, reason)
        await asyncio.sleep(delay)
