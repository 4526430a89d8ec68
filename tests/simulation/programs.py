"""What the simulated processes run: users' code on the real publisher and listener."""

import asyncio
import base64
import functools
import random

from listener import Listener, Reject
from pubsub import Queue
from pubsub.errors import PublishError
from tests.simulation.ledger import INPUT, OUTPUT, output_of
from tests.simulation.scenario import LONGEST_RETRY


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
def declare(name, shards):
    return Queue(name, str, shards=shards, id=_name)


async def publish(world, process, publisher, plan):
    queue = declare(INPUT, world.scenario.publishers[plan.publisher])

    async def attempt(items, call):
        names = [item.name for item in items]
        for name in names:
            account = world.ledger.accounts[name]
            account.not_before, account.publisher = world.loop.now + plan.delay, process
        world.look_for_sleepers()
        try:
            await call
        except PublishError as error:
            world.note(process, f"publish of {names} raised {type(error).__name__}")
            return
        world.note(process, f"publish of {names} returned")
        world.ledger.promise(names)

    async def one(item):
        await attempt([item], publisher.publish(queue, _text(item), delay=plan.delay))

    if plan.how == "one by one":
        for item, gap in zip(plan.items, plan.gaps, strict=True):
            await asyncio.sleep(gap)
            await one(item)
    elif plan.how == "together":
        await asyncio.gather(*map(one, plan.items))
    else:
        texts, pack = map(_text, plan.items), plan.how == "packed"
        await attempt(plan.items, publisher.publish_many(queue, texts, delay=plan.delay, pack=pack))


def make_listener(world, process, **seams):
    scenario, plan = world.scenario, world.scenario.listeners[process.name]
    app = Listener(
        max_idle=plan.max_idle,
        min_interval=plan.min_interval,
        batch_size=plan.batch_size,
        shutdown_timeout=plan.shutdown_timeout,
        **seams,
    )
    jobs, results = declare(INPUT, plan.shards), declare(OUTPUT, plan.shards)
    options = {
        "concurrency": plan.concurrency,
        "lease": scenario.lease,
        "max_attempts": scenario.max_attempts,
        "retry_delay": 1,
        "max_retry_delay": LONGEST_RETRY,
    }
    busy_keys = set()

    async def handle_all(texts):
        accounts = [world.ledger.accounts[_name(text)] for text in texts]
        for account in accounts:
            await _work_on(world, process, account)
        for account in accounts:
            if account.handled and scenario.is_peaceful and not world.cornered:
                world.violate("repeated", f"{account.item.name} ran twice with no fault")
            account.handled += 1
            world.note(process, f"handled {account.item.name}")

    async def handle(text):
        await handle_all([text])

    async def handle_in_turn(text):
        if _key(text) in busy_keys:
            world.violate("overlap", f"{process.name} ran two items of one key at once")
        busy_keys.add(_key(text))
        try:
            await handle(text)
        finally:
            busy_keys.discard(_key(text))

    async def pass_on(text):
        await handle(text)
        return output_of(_name(text))

    if scenario.style == "pipeline":
        app.on(jobs, output=results, **options)(pass_on)
        app.on(results, **options)(handle)
    elif scenario.style == "serial":
        app.on(jobs, serial_by=_key, **options)(handle_in_turn)
    elif scenario.style == "batch":
        app.on_batch(jobs, size=4, **options)(handle_all)
    else:
        app.on(jobs, **options)(handle)
    return app


async def _work_on(world, process, account):
    item = account.item
    world.note(process, f"starts {item.name}")
    if world.loop.now < account.not_before:
        world.violate("early", f"{item.name} ran before its delay was over")
    late = account.not_before and world.loop.now > account.not_before + 2
    if late and world.scenario.is_prompt and not world.cornered:
        world.violate("late", f"{item.name} ran more than 2 s after it was due")
    if item.seconds:
        await asyncio.sleep(item.seconds)
    world.check_awake(process, f"runs {item.name}", account.queue)
    if item.nature == "killer":
        world.crash(process, item)
        await world.loop.create_future()
    if item.nature in ("broken", "rejected") or account.failures < item.failures:
        account.failures += 1
        raise Reject if item.nature == "rejected" else ValueError(item.name)
