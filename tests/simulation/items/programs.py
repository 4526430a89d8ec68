"""What the simulated processes run: users' code on the real publisher and listener."""

import asyncio
import base64
import functools
import math
import random

from listener import Defer, Listener, Reject, Retry
from pubsub import Queue
from pubsub.errors import PublishError
from tests.simulation.items.scenario import LONGEST_RETRY
from tests.simulation.items.tracker import INPUT, OUTPUT, ItemTracker, output_of


def _name(text):
    return text.partition(" ")[0]


def _key(text):
    return _name(text)[-1] in "02468"


@functools.cache
def _padding():
    return " " + base64.b64encode(random.Random(0).randbytes(52_000)).decode()


def _text(item):
    return item.name + (_padding() if item.nature == "huge" else "")


@functools.cache
def _declare(name, shards, format="wakeq"):
    return Queue(name, str, shards=shards, id=_name, format=format)


class ItemFamily(ItemTracker):
    """Plays the `Scenario` that a subclass draws."""

    def __init__(self, world, rng):
        super().__init__(world, scenario := self.draw(rng))
        world.note(None, str(scenario))
        world.network.latency = scenario.latency
        for name, plan in scenario.listeners.items():
            world.add_listener(name, self._make_listener, at=plan.starts_at, restarts=plan.restarts)
        for plan in scenario.publishes:
            program = functools.partial(self.publish, plan)
            world.add_client(plan.publisher, program, at=plan.at, then=plan.then)
        for fault in scenario.faults:
            world.add_fault(fault)

    def draw(self, rng):
        raise NotImplementedError

    def must_run_once(self):
        """Whether nothing in this scenario excuses a repeat."""
        return self.scenario.is_peaceful

    def allowed_lateness(self, tracked):
        """The seconds after its due time within which the item must start."""
        return 2 if self.scenario.is_prompt else math.inf

    def wait_option(self, delay):
        """How a publish asks for its delay."""
        return {"delay": delay}

    async def publish(self, plan, process, publisher):
        world, queue = self.world, _declare(INPUT, self.scenario.publishers[plan.publisher])

        async def attempt(items, call):
            names = [item.name for item in items]
            for name in names:
                tracked = self.items[name]
                tracked.not_before, tracked.publisher = world.loop.now + plan.delay, process
            world.check_sleepers()
            try:
                await call
            except PublishError as error:
                world.note(process, f"publish of {names} raised {type(error).__name__}")
                return
            world.note(process, f"publish of {names} returned")
            self.promise(names)

        async def one(item):
            call = publisher.publish(queue, _text(item), **self.wait_option(plan.delay))
            await attempt([item], call)

        if plan.how == "one by one":
            for item, gap in zip(plan.items, plan.gaps, strict=True):
                await asyncio.sleep(gap)
                await one(item)
        elif plan.how == "together":
            await asyncio.gather(*map(one, plan.items))
        else:
            texts, pack = map(_text, plan.items), plan.how == "packed"
            call = publisher.publish_many(queue, texts, pack=pack, **self.wait_option(plan.delay))
            await attempt(plan.items, call)

    def _make_listener(self, process, **settings):
        scenario, plan = self.scenario, self.scenario.listeners[process.name]
        app = Listener(
            max_idle=plan.max_idle,
            min_interval=plan.min_interval,
            batch_size=plan.batch_size,
            shutdown_timeout=plan.shutdown_timeout,
            **settings,
        )
        jobs, results = _declare(INPUT, plan.shards, scenario.format), _declare(OUTPUT, plan.shards)
        options = {
            "concurrency": plan.concurrency,
            "lease": scenario.lease,
            "max_attempts": scenario.max_attempts,
            "retry_delay": 1,
            "max_retry_delay": LONGEST_RETRY,
        }
        busy_keys = set()

        async def handle_all(texts):
            batch = [self.items[_name(text)] for text in texts]
            for tracked in batch:
                await self._work_on(process, tracked)
            for tracked in batch:
                self._count_run(process, tracked)

        async def handle(text):
            await handle_all([text])

        async def handle_in_turn(text):
            if _key(text) in busy_keys:
                self.world.violate("overlap", f"{process.name} ran two items of one key at once")
            busy_keys.add(_key(text))
            try:
                await handle(text)
            finally:
                busy_keys.discard(_key(text))

        async def return_output(text):
            await handle(text)
            return output_of(_name(text))

        async def publish_output(text):
            await handle(text)
            await app.async_publisher.publish(results, output_of(_name(text)))

        if scenario.style in ("pipeline", "publishing"):
            if plan.only != OUTPUT and scenario.style == "pipeline":
                app.on(jobs, output=results, **options)(return_output)
            elif plan.only != OUTPUT:
                app.on(jobs, **options)(publish_output)
            if plan.only != INPUT:
                app.on(results, **options)(handle)
        elif scenario.style == "serial":
            app.on(jobs, serial_by=_key, **options)(handle_in_turn)
        elif scenario.style == "batch":
            app.on_batch(jobs, size=4, **options)(handle_all)
        else:
            app.on(jobs, **options)(handle)
        return app

    async def _work_on(self, process, tracked):
        world, item = self.world, tracked.item
        world.note(process, f"starts {item.name}")
        if world.loop.now < tracked.not_before:
            world.violate("early", f"{item.name} ran before its delay was over")
        lateness = world.loop.now - tracked.not_before if tracked.not_before else 0
        if lateness > self.allowed_lateness(tracked) and not world.sleeper_is_alone:
            world.violate("late", f"{item.name} ran {lateness:.1f} s after it was due")
        if item.seconds:
            await asyncio.sleep(item.seconds)
        world.check_awake(process, f"runs {item.name}", tracked.queue)
        if item.nature == "killer":
            await world.crash(process, item.name)
        if tracked.deferrals < len(item.deferrals):
            after = item.deferrals[tracked.deferrals]
            tracked.deferrals += 1
            self._expect_back(tracked, after)
            raise Defer(after)
        if item.nature in ("broken", "rejected") or tracked.failures < item.failures:
            tracked.failures += 1
            if item.retry_after:
                self._expect_back(tracked, item.retry_after)
                raise Retry(after=item.retry_after)
            raise Reject if item.nature == "rejected" else ValueError(item.name)

    def _expect_back(self, tracked, after):
        """After a fault, or in a batch that is halved, an item may run again at any time."""
        if self.scenario.is_peaceful and self.scenario.style != "batch":
            tracked.not_before = self.world.loop.now + after

    def _count_run(self, process, tracked):
        if tracked.handled and self.must_run_once() and not self.world.sleeper_is_alone:
            self.world.violate("repeated", f"{tracked.item.name} ran twice with no need")
        tracked.handled += 1
        self.world.note(process, f"handled {tracked.item.name}")
