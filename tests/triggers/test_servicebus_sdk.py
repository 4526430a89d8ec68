"""The SDK's own habits: its credits, its spans, and the private parts that it may rename."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import azure.servicebus
import pytest
from azure.core.settings import settings
from azure.servicebus.aio import ServiceBusClient

from tests.support.standin.rig import Rig

LISTEN = """
import asyncio, sys
from triggers.errors import ConfigurationError
from triggers.servicebus import ServiceBusAddress

try:
    asyncio.run(ServiceBusAddress(*sys.argv[1:]).connect().subscribe(["a"], None))
except ConfigurationError as error:
    print(error)
"""


@pytest.fixture
async def rig(own_standin):
    async with Rig(own_standin) as made:
        yield made


async def test_a_throttled_peek_is_proof_of_life(rig):
    bus = rig.bus(timing={"quiet": 0.02})
    receiver = await rig.listen(bus)
    rig.standin.throttle_peeks(5)
    await rig.until(lambda stats: stats.throttled == 5)
    await bus.send("a", b"after")
    assert await receiver.next() == b"after"


async def test_a_link_outlives_the_credits_that_the_sdk_gives_for_answers(rig, monkeypatch):
    # The SDK's 10,000 last for 83 idle hours.
    monkeypatch.setattr("azure.servicebus._pyamqp.aio._link_async.DEFAULT_LINK_CREDIT", 10)
    receiver = await rig.listen(rig.bus(timing={"quiet": 0.005}))
    await rig.until(lambda stats: stats.peeks > 35)
    assert receiver.reasons == []


@pytest.fixture
def spans():
    """The names of the spans that any Azure SDK makes, through azure-core's plug-in interface."""
    tracer = MagicMock()
    tracer.return_value.__enter__.return_value.to_header.return_value = {}
    settings.tracing_implementation = tracer
    yield lambda: [call.kwargs.get("name") for call in tracer.call_args_list]
    settings.tracing_implementation.unset_value()


async def test_an_idle_listener_makes_no_span_and_the_application_s_receiver_still_does(rig, spans):
    await rig.address(subscription="theirs").provision(None)
    await rig.listen(rig.bus(timing={"quiet": 0.02, "cleanup_interval": 0.02}))
    made, before = len(spans()), rig.stats()
    await rig.until(
        lambda now: (
            now.peeks > before.peeks + 2 and now.management_calls > before.management_calls + 2
        )
    )
    assert spans()[made:] == []
    async with ServiceBusClient.from_connection_string(rig.standin.connection_string) as client:
        await client.get_subscription_receiver(rig.topic, "theirs").peek_messages()
    assert spans()[made:] == ["ServiceBus.peek"]


@pytest.mark.parametrize(
    "name",
    ["_create_handler", "_cbs_authenticator", "_received_delivery_tags", "current_link_credit"],
)
async def test_an_sdk_that_has_renamed_a_private_part_is_refused_by_name(standin, tmp_path, name):
    copy = tmp_path / "azure" / "servicebus"
    shutil.copytree(Path(azure.servicebus.__file__).parent, copy)
    for file in copy.rglob("*.py"):
        if name in (source := file.read_text()):
            file.write_text(re.sub(rf"\b{name}\b", "renamed", source))
    listener = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-c", LISTEN, standin.connection_string, "renamed"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert re.search(f"cannot use azure-servicebus .*{name}.* Upgrade", listener.stdout), listener
