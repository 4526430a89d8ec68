"""The scaling agent: sleeps on an app's triggers, and scales a target to fit its queues."""

import asyncio
import operator
from collections import Counter
from dataclasses import replace

from listener.app import Listener
from listener.scaling.fleet import Fleet
from listener.scaling.governor import Limits
from listener.scaling.policy import Backlog, DrainPolicy, Policy
from listener.scaling.scout import Scout
from listener.scaling.targets import Target
from pubsub.connection import Connection
from pubsub.settings import Settings
from triggers._runtime.clock import Duration, monotonic
from triggers._runtime.lifecycle import run_until_signalled
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on, running_loop
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers.audience import ObserverSet
from triggers.errors import ConfigurationError
from triggers.router import TriggerRouter
from triggers.servicebus import ServiceBusAddress

log = get_logger("wakeq.scaling")

_TICK = 1.0


class Agent:
    """Takes its queues and settings from `app`, and runs none of its handlers or hooks.

    Every instance serves every queue, so the queue that needs the most decides.
    """

    def __init__(
        self,
        app: Listener,
        target: Target,
        *,
        maximum: int = 20,
        minimum: int = 0,
        cooldown: Duration = 60,
        max_hold: Duration | None = None,
        policy: Policy | None = None,
        subscription: str | None = None,
    ) -> None:
        if not hasattr(target, "scale"):
            raise TypeError(f"{target!r} is no target; to use a function, pass Callback(function)")
        if isinstance(policy, type) or not (policy is None or callable(policy)):
            raise TypeError(f"policy must be a function from a Backlog to a number: {policy!r}")
        self._app, self._subscription = app, subscription
        limits = Limits.checked(minimum, maximum, cooldown, max_hold)
        self._limits = replace(limits, retires=getattr(target, "retires", False))
        self._fleet = Fleet(target, self._limits)
        self._policy = policy or DrainPolicy()
        self._failing_queues: set[str] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = asyncio.Event()
        self._failure: BaseException | None = None
        self._news = Signal()

    @property
    def instances(self) -> int:
        """How many the target was last asked for."""
        return self._fleet.instances

    def run(self) -> None:
        """Serve until `stop`, SIGINT or SIGTERM. A second signal exits at once."""
        if running_loop():
            raise RuntimeError("an event loop is already running here: use `await agent.serve()`")
        run_until_signalled(self.serve, self.stop)

    def stop(self) -> None:
        """Begin to shut down, from any thread."""
        if self._loop:
            call_on(self._loop, self._stopping.set)
        else:
            self._stopping.set()

    async def serve(self) -> None:
        """Serve until `stop` or cancellation. Raises `ConfigurationError` if it never can."""
        if self._loop:
            raise RuntimeError("an agent serves once: make another")
        self._loop = asyncio.get_running_loop()
        steering = Tasks(self._fail)
        steering.spawn(self._watch())
        try:
            await self._stopping.wait()
        finally:
            await steering.cancel()
            await self._fleet.target.close()
        if self._failure:
            raise self._failure

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._stopping.set()

    def _settings(self) -> Settings:
        """The app's, with a subscription of the agent's own: a shared one would steal triggers."""
        settings = self._app.describe().read_settings()
        if not isinstance(bus := settings.bus, ServiceBusAddress):
            return settings
        own, theirs = self._subscription, bus.subscription
        if (own and own.lower() == (theirs or "").lower()) or not (own or bus.create):
            raise ConfigurationError(
                "The agent needs a subscription that no worker uses: create one, and name it with "
                "--subscription (or subscription=)"
            )
        unpolled = [each.queue.name for each in self._app.queues if not each.handling.poll]
        if theirs and unpolled and self._limits.maximum > 1:
            log.warning(
                "Workers that share the subscription %r take each other's triggers: "
                "set poll= on queue %r",
                theirs,
                unpolled[0],
            )
        return replace(settings, bus=replace(bus, subscription=own))

    async def _watch(self) -> None:
        if not self._app.queues:
            raise ConfigurationError("The app has no queue to watch: add one with @app.on(queue)")
        connection = Connection(self._settings(), Counter())
        router = TriggerRouter(connection.bus, ObserverSet(), self._fail)
        scouts = [
            Scout(listener, connection, self._fleet, self._news.notify, self._fail)
            for listener in self._app.queues
        ]
        try:
            await self._fleet.adopt()
            for scout in scouts:
                scout.open()
                router.route(connection.settings.storage.account, scout.name, scout.hear)
            router.start()
            await self._steer(scouts)
        finally:
            await all_of([router.close(), *(scout.close() for scout in scouts)])
            await connection.close()

    async def _steer(self, scouts: list[Scout]) -> None:
        fleet = self._fleet
        while True:
            wanted = self._decide(scouts)
            if wanted < fleet.instances:
                # Workers may have taken work that no trigger told of.
                measured = all(await all_of([scout.survey() for scout in scouts]))
                wanted = max(self._decide(scouts), 0 if measured else fleet.instances)
            if wanted != fleet.instances or fleet.in_doubt:
                await fleet.scale(wanted)
                for scout in scouts:
                    scout.stir()
            else:
                await self._news.wait(_TICK if fleet.above_reserve else None)

    def _decide(self, scouts: list[Scout]) -> int:
        now = monotonic()
        wish = max(self._wish(scout, now) for scout in scouts)
        busy = any(scout.ledger.busy(now) for scout in scouts)
        return self._fleet.governor.decide(wish, busy, now)

    def _wish(self, scout: Scout, now: float) -> int:
        fleet, ledger = self._fleet, scout.ledger
        try:
            backlog = Backlog(
                scout.name,
                ledger.items,
                ledger.ready,
                ledger.age(now),
                ledger.rate,
                scout.slots,
                fleet.instances,
                now - fleet.governor.grew_at,
                fleet.target.cpu(),
            )
            wish = operator.index(self._policy(backlog))
        except Exception:
            if scout.name not in self._failing_queues:
                self._failing_queues.add(scout.name)
                log.exception("The policy failed for queue %r, and will be asked again", scout.name)
            return max(1, fleet.instances) if ledger.ready else 0
        self._failing_queues.discard(scout.name)
        return wish
