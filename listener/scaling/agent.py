"""The scaling agent: sleeps on an app's triggers, and scales a target to fit its queues."""

import operator
from collections import Counter
from contextvars import copy_context
from dataclasses import replace

from listener.app import Listener
from listener.description import Description
from listener.scaling.driver import TargetDriver
from listener.scaling.limiter import Limits
from listener.scaling.monitor import BacklogMonitor
from listener.scaling.policy import DrainPolicy, Policy
from listener.scaling.targets import Target
from listener.topics import Registration
from pubsub.connection import Connection
from pubsub.settings import Settings
from pubsub.topics import Subscriber
from triggers._runtime.clock import Duration, monotonic
from triggers._runtime.lifecycle import Lifecycle, run_until_signalled
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import running_loop
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers._runtime.user_code import UserCode
from triggers.errors import ConfigurationError
from triggers.observers import ObserverSet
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
            raise TypeError(
                f"{target!r} is not a target; to use a function, pass Callback(function)"
            )
        if isinstance(policy, type) or not (policy is None or callable(policy)):
            raise TypeError(f"policy must be a function from a Backlog to a number: {policy!r}")
        self._app, self._subscription = app, subscription
        limits = Limits.checked(minimum, maximum, cooldown, max_hold)
        self._limits = replace(limits, retires=getattr(target, "retires", False))
        self._user_code = UserCode("wakeq-agent")
        self._driver = TargetDriver(target, self._limits, self._user_code)
        self._policy = policy or DrainPolicy()
        self._failing_queues: set[str] = set()
        self._lifecycle = Lifecycle()
        self._has_served = False
        self._changed = Signal()

    @property
    def instances(self) -> int:
        """How many the target was last asked for."""
        return self._driver.instances

    def run(self) -> None:
        """Serve until `stop`, SIGINT or SIGTERM. A second signal exits at once."""
        if running_loop():
            raise RuntimeError("an event loop is already running here: use `await agent.serve()`")
        run_until_signalled(self.serve, self.stop)

    def stop(self) -> None:
        """Begin to shut down, from any thread."""
        self._lifecycle.stop()

    async def serve(self) -> None:
        """Serve until `stop` or cancellation. Raises `ConfigurationError` if it never can."""
        if self._has_served:
            raise RuntimeError("an agent serves once: make another")
        self._has_served = True
        self._user_code.context = copy_context()
        tasks = Tasks(self._lifecycle.fail)
        tasks.spawn(self._watch())
        try:
            await self._lifecycle.wait()
        finally:
            await tasks.cancel()
            await self._driver.close()
        self._lifecycle.raise_failure()

    def _settings(self, description: Description) -> Settings:
        """The app's settings, but not its subscription, which gives a trigger to one reader."""
        settings = description.read_settings()
        if not isinstance(bus := settings.bus, ServiceBusAddress):
            return settings
        own, theirs = self._subscription, bus.subscription
        if (own and own.lower() == (theirs or "").lower()) or not (own or bus.create):
            raise ConfigurationError(
                "The agent needs a subscription that no worker uses: create one, and name it with "
                "--subscription (or subscription=)"
            )
        unpolled = [each.queue.name for each in description.queues if not each.options.poll]
        if theirs and unpolled and self._limits.maximum > 1:
            log.warning(
                "Workers that share the subscription %r take each other's triggers: "
                "set poll= on queue %r",
                theirs,
                unpolled[0],
            )
        return replace(settings, bus=replace(bus, subscription=own))

    async def _watch(self) -> None:
        description = self._app.describe()
        if not description.queues:
            raise ConfigurationError("The app has no queue to watch: add one with @app.on(queue)")
        connection = Connection(self._settings(description), Counter())
        router = TriggerRouter(connection.bus, ObserverSet(), self._lifecycle.fail)
        monitors = [
            BacklogMonitor(
                queue, connection, self._driver, self._changed.notify, self._lifecycle.fail
            )
            for queue in description.queues
        ]
        registrations: list[Registration] = []
        try:
            # A subscriber gets no work until it is added, so no worker would start to add it.
            for each in description.queues:
                if isinstance(each.queue, Subscriber):
                    registrations.append(Registration(connection, each.queue, self._lifecycle.fail))
                    registrations[-1].start()
            await self._driver.adopt()
            for monitor in monitors:
                monitor.start()
                router.route(connection.settings.storage.account, monitor.name, monitor.on_event)
            router.start()
            await self._keep_scaling(monitors)
        finally:
            await all_of([router.close(), *(each.close() for each in registrations)])
            await all_of([monitor.close() for monitor in monitors])
            await connection.close()

    async def _keep_scaling(self, monitors: list[BacklogMonitor]) -> None:
        driver = self._driver
        while True:
            wanted = self._decide(monitors)
            if wanted < driver.instances:
                # Measure before scaling in: workers may be running work that had no trigger.
                measured = all(await all_of([monitor.sample() for monitor in monitors]))
                wanted = max(self._decide(monitors), 0 if measured else driver.instances)
            if wanted != driver.instances or driver.unconfirmed:
                await driver.scale(wanted)
                for monitor in monitors:
                    monitor.notify()
            else:
                await self._changed.wait(_TICK if driver.above_minimum else None)

    def _decide(self, monitors: list[BacklogMonitor]) -> int:
        now = monotonic()
        needed = max(self._needed(monitor, now) for monitor in monitors)
        busy = any(monitor.busy(now) for monitor in monitors)
        return self._driver.limiter.decide(needed, busy, now)

    def _needed(self, monitor: BacklogMonitor, now: float) -> int:
        try:
            needed = operator.index(self._user_code.call_now(self._policy, monitor.backlog(now)))
        except Exception:
            if monitor.name not in self._failing_queues:
                self._failing_queues.add(monitor.name)
                log.exception(
                    "The policy failed for queue %r, and will be asked again", monitor.name
                )
            return max(1, self._driver.instances) if monitor.has_ready_work else 0
        self._failing_queues.discard(monitor.name)
        return int(min(needed, monitor.most_instances))
