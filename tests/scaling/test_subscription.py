"""The agent never reads the subscription of its workers."""

import asyncio

import pytest

from listener import Listener
from listener.scaling import Agent, Callback
from pubsub import AsyncPublisher, Queue
from pubsub.stores.embedded import MemoryStorage
from tests.support.standin.rig import Rig
from tests.support.waiting import until
from triggers.errors import ConfigurationError

JOBS = Queue("jobs", int)


def _app(**options):
    app = Listener(subscription="workers", **options)
    app.on(JOBS)(lambda item: None)
    return app


async def test_a_trigger_reaches_the_agent_and_is_left_for_the_workers_too(standin):
    async with Rig(standin) as rig:
        options = {"storage": MemoryStorage(), "bus": standin.connection_string, "topic": rig.topic}
        workers = rig.address(subscription="workers")
        await workers.provision(None)
        agent = Agent(_app(**options), Callback(lambda instances: None))
        serving = asyncio.create_task(agent.serve())
        try:
            await rig.until(lambda stats: len(stats.subscriptions) == 2)
            async with AsyncPublisher(**options) as publisher:
                await publisher.publish(JOBS, 1)
            await until(lambda: agent.instances)
            ear = await rig.listen(rig.bus(subscription="workers"), None)
            assert b"jobs" in await ear.next()
        finally:
            agent.stop()
            await serving


@pytest.mark.parametrize(("own", "create"), [("WORKERS", True), (None, False)])
async def test_an_agent_that_could_only_share_is_refused(standin, own, create):
    app = _app(storage=MemoryStorage(), bus=standin.connection_string, create=create)
    with pytest.raises(ConfigurationError, match="subscription that no worker uses"):
        await Agent(app, Callback(print), subscription=own).serve()
