"""The JavaScript in docs/wire-format.md works, with Azure's own npm clients."""

import asyncio
import os
import re
from pathlib import Path

import pytest

from listener import Listener, State
from listener.rules import wake
from pubsub import AsyncAdmin, Queue
from tests.support import node_clients
from tests.support.waiting import until

PAGE = Path(__file__).parents[2] / "docs/wire-format.md"
[PROGRAM] = re.findall(r"(?ms)^```js\n(.*?)^```", PAGE.read_text())
ITEMS = [{"account": "a", "cents": 5}, {"account": "b", "cents": 7}]


@pytest.fixture
def publish_from_node(azurite, standin, queue_name, tmp_path, monkeypatch):
    """Runs the program with these edits beside a sleeping listener. Gives items and reasons."""
    monkeypatch.setattr(wake, "MAX_COVER", 0.1)  # A listener is awake this long after a link-up.
    (tmp_path / "node_modules").symlink_to(node_clients.install())
    storage, bus, queue = azurite.connection_string, standin.connection_string, Queue(queue_name)
    env = {"WAKEQ_STORAGE": storage, "WAKEQ_BUS": bus, "WAKEQ_TOPIC": queue_name}

    async def run_node(edits):
        program = PROGRAM
        for old, new in (edits | {'"charges"': f'"{queue_name}"'}).items():
            assert old in program
            program = program.replace(old, new)
        (tmp_path / "publish.mjs").write_text(program)
        node = await asyncio.create_subprocess_exec(
            "node", tmp_path / "publish.mjs", env=env | {"PATH": os.environ["PATH"]}
        )
        try:
            assert await asyncio.wait_for(node.wait(), 60) == 0
        finally:
            if node.returncode is None:
                node.kill()

    async def publish(edits):
        app, handled = Listener(storage=storage, bus=bus, topic=queue_name, max_idle=0.1), []

        @app.on(queue)
        async def record(item):
            handled.append(item)

        def is_asleep_after(triggers):
            state = app[queue].query_state()
            return (state.link, state.state, state.triggers) == ("up", State.ASLEEP, triggers)

        serving = asyncio.create_task(app.serve())
        try:
            await until(lambda: is_asleep_after(0), 90)
            await run_node(edits)
            await until(lambda: is_asleep_after(1), 60)
        finally:
            app.stop()
            await serving
        async with AsyncAdmin(storage=storage, bus="none") as admin:
            reasons = [letter.reason for letter in await admin.dead_letters(queue)]
        return sorted(handled, key=str), reasons

    return publish


async def test_the_documented_program_wakes_a_sleeping_listener(publish_from_node):
    assert await publish_from_node({}) == (ITEMS, [])


async def test_a_string_trigger_is_heard_and_lost_line_breaks_are_named(publish_from_node):
    edits = {
        "body: envelope": "body: JSON.stringify(envelope)",
        "sendMessage(text,": 'sendMessage("wakeq:1:text:" + content,',
    }
    handled, [reason] = await publish_from_node(edits)
    assert not handled
    assert "Some SDKs delete line breaks: write the message as wakeq:1:zlib:" in reason
