"""The local bus among real processes that die, freeze and fork, and in a folder that changes."""

import asyncio
import contextlib
import errno
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.triggers.recording import RecordingReceiver, connection, listening, running, until
from triggers import ConfigurationError, local
from triggers.bus import MAX_EVENT_BYTES
from triggers.local import FrameCodec, LocalBusAddress

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

PRELUDE = """
import asyncio, gc, os, sys
from triggers.local import LocalBusAddress
bus = LocalBusAddress(sys.argv[1], "topic").connect()
class Printer:
    def on_message(self, body): print(body[:10].decode(), flush=True)
    def on_link_up(self): print("up", flush=True)
"""
SUBSCRIBER = "asyncio.run(bus.subscribe(['a/q'], Printer()))"


@pytest.fixture
def address(tmp_path):
    return LocalBusAddress(tmp_path, "topic")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "bus" / "topic"


@pytest.fixture
async def sender(address):
    async with connection(address) as bus:
        yield bus


@pytest.fixture
def spawn(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(code):
            command = [sys.executable, "-c", PRELUDE + code, str(tmp_path)]
            root = Path(__file__).parents[2]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root)
            cleanup.enter_context(child)
            cleanup.callback(child.kill)
            return child

        yield start


def the_registration(folder):
    [path] = folder.iterdir()
    return json.loads(path.read_text())


def leave_registration(folder, port, subjects=None):
    """What a killed subscriber leaves behind."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    fields = {"port": port, "key": "ab" * 32, "subjects": subjects}
    (folder / "dead.json").write_text(json.dumps(fields))


async def test_a_message_arrives_though_its_sender_dies_as_send_returns(address, spawn):
    code = """
async def main():
    await bus.send('a/q', b'last words')
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    async with listening(address) as receiver:
        assert spawn(code).wait() != 0  # This loop is held, so nothing is even accepted yet.
        assert await receiver.until_received(b"last words") == [b"last words"]


async def test_a_killed_subscriber_is_cleared_and_fails_no_send(address, folder, sender, spawn):
    child = spawn(SUBSCRIBER)
    assert child.stdout.readline() == "up\n"
    await sender.send("a/q", b"hello")
    assert child.stdout.readline() == "hello\n"
    child.kill()
    child.wait()
    await sender.send("a/q", b"anyone?")
    assert list(folder.iterdir()) == []


async def test_a_frozen_subscriber_holds_nobody_up_and_learns_of_its_gap(
    address, folder, sender, spawn
):
    child = spawn(SUBSCRIBER)
    assert child.stdout.readline() == "up\n"
    psutil.Process(child.pid).suspend()
    async with listening(address) as healthy:
        await sender.send("a/q", b"kept")
        flood = 0
        while len(list(folder.iterdir())) == 2:
            await sender.send("a/q", b"x" * MAX_EVENT_BYTES)
            flood += 1
        await sender.send("a/q", b"missed")
        assert len(await healthy.until_received(b"missed")) == flood + 2
    psutil.Process(child.pid).resume()
    assert child.stdout.readline() == "kept\n"
    assert "up\n" in child.stdout
    await sender.send("a/q", b"again")
    assert "again\n" in child.stdout


@posix
async def test_both_sides_of_a_fork_can_send_and_the_parent_stays_subscribed(address, spawn):
    code = """
loop = asyncio.new_event_loop()
up = loop.create_future()
class Waiter(Printer):
    def on_link_up(self): up.set_result(None)
subscription = loop.create_task(bus.subscribe([], Waiter()))
loop.run_until_complete(up)
loop.run_until_complete(bus.send('a/q', b'before'))
async def flood(letter):
    for _ in range(30): await bus.send('a/q', letter * 60_000)
if (pid := os.fork()) == 0:
    subscription.get_coro().close()  # As the garbage collector would.
    asyncio.run(flood(b'c'))
    os._exit(0)
loop.run_until_complete(flood(b'p'))
os.waitpid(pid, 0)
print(len(os.listdir(sys.argv[1] + '/bus/topic')), flush=True)
os._exit(0)
"""
    async with listening(address) as receiver:
        child = spawn(code)
        await until(lambda: len(receiver.bodies) == 61 and child.poll() is not None)
    assert sorted(receiver.bodies) == [b"before"] + [b"c" * 60_000] * 30 + [b"p" * 60_000] * 30
    assert child.stdout.read() == "2\n"


async def test_a_burst_larger_than_the_socket_buffers_arrives_whole(address, sender):
    bodies = [b"%04d" % number * (MAX_EVENT_BYTES // 4) for number in range(150)]
    async with listening(address) as receiver:
        await asyncio.gather(*(sender.send("a/q", body) for body in bodies))
        assert await receiver.until_received(bodies[-1]) == bodies
        assert receiver.ups == 1


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_cancelled_send_does_not_spoil_the_next(address, sender, turns):
    async with listening(address) as receiver:
        async with running(sender.send("a/q", b"maybe")):
            for _ in range(turns):
                await asyncio.sleep(0)
        await sender.send("a/q", b"surely")
        assert await receiver.until_received(b"surely") in ([b"surely"], [b"maybe", b"surely"])


async def test_it_uses_no_thread_keeps_one_connection_and_leaves_nothing(address, folder, sender):
    threads = set(threading.enumerate())
    async with listening(address) as receiver:
        for body in (b"1", b"2", b"3"):
            await sender.send("a/q", body)
        await receiver.until_received(b"3")
        port = the_registration(folder)["port"]
        links = psutil.Process().net_connections("tcp")
        assert len([link for link in links if link.raddr and link.raddr.port == port]) == 1
        assert {link.laddr.ip for link in links if link.laddr.port == port} == {"127.0.0.1"}
        assert set(threading.enumerate()) <= threads
    assert list(folder.iterdir()) == []


async def test_topics_do_not_mix(address, sender, tmp_path):
    async with (
        listening(LocalBusAddress(tmp_path, "other")) as other,
        listening(address) as receiver,
    ):
        await sender.send("a/q", b"ours")
        await receiver.until_received(b"ours")
        assert other.bodies == []


async def test_a_deleted_folder_is_restored_with_a_link_up(address, sender, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "CHECK_INTERVAL", 0.02)
    async with listening(address) as receiver:
        shutil.rmtree(tmp_path)
        await until(lambda: receiver.ups == 2)
        await sender.send("a/q", b"found")
        assert await receiver.until_received(b"found") == [b"found"]


async def test_a_connected_sender_prompts_a_new_registration(address, folder, sender, monkeypatch):
    monkeypatch.setattr(local, "CHECK_INTERVAL", 3600)
    async with listening(address) as receiver:
        await sender.send("a/q", b"first")
        shutil.rmtree(folder)
        await sender.send("a/q", b"missed")
        await until(lambda: receiver.ups == 2)
        assert receiver.downs == []


async def test_a_full_disk_is_a_link_down_until_there_is_room(folder, sender, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(local, "CHECK_INTERVAL", 0.02)
    receiver = RecordingReceiver()
    async with running(sender.subscribe(None, receiver)):
        with monkeypatch.context() as full:
            full.setattr(Path, "replace", refuse)
            await until(lambda: receiver.downs)
        await until(lambda: receiver.ups)
        assert len(list(folder.iterdir())) == 1
    assert "No space left" in receiver.downs[0]


async def test_a_new_subscriber_clears_dead_and_damaged_registrations(address, folder):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        leave_registration(folder, unanswered.getsockname()[1], ["never/sent"])
        (folder / "empty.json").touch()
        async with listening(address, ["a/q"]):
            assert the_registration(folder)["subjects"] == ["a/q"]


async def test_another_versions_subscriber_is_woken_by_losing_its_registration(
    folder, sender, caplog
):
    folder.mkdir(0o700, parents=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        released = {"port": server.getsockname()[1], "secret": "ab" * 32, "subjects": None}
        for _ in range(2):
            (folder / "old.json").write_text(json.dumps(released))
            await sender.send("a/q", b"work")
            assert list(folder.iterdir()) == []
    [warning] = caplog.messages
    assert "another version" in warning


async def test_a_released_sender_cannot_take_a_registration_for_one_of_its_own(address, folder):
    async with listening(address):
        assert "secret" not in the_registration(folder)


@posix
async def test_the_folder_and_the_key_are_private(address, folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    async with listening(address):
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


@posix
async def test_another_users_folder_is_refused(address, sender, monkeypatch):
    async with listening(address):
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(ConfigurationError, match="another user"):
            await sender.send("a/q", b"private")
        with pytest.raises(ConfigurationError, match="another user"):
            await sender.subscribe(None, RecordingReceiver())


async def test_a_file_in_place_of_the_folder_is_a_configuration_error(tmp_path, sender):
    (tmp_path / "bus").touch()
    with pytest.raises(ConfigurationError, match="Name a folder"):
        await sender.subscribe(None, RecordingReceiver())


@pytest.mark.parametrize(
    "data",
    [FrameCodec(b"?" * 32).encode(b"forged"), b"GET / HTTP/1.1\r\n\r\n"],
    ids=["forged", "http"],
)
async def test_a_sender_without_the_key_is_disconnected(address, folder, sender, data):
    async with listening(address) as receiver:
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", the_registration(folder)["port"]
        )
        writer.write(data)
        with contextlib.suppress(ConnectionError):
            assert await reader.read() == b""
        writer.close()
        await sender.send("a/q", b"real")
        assert await receiver.until_received(b"real") == [b"real"]


async def test_whoever_gets_a_dead_subscribers_port_can_read_nothing(folder, sender):
    with socket.create_server(("127.0.0.1", 0)) as successor:
        leave_registration(folder, successor.getsockname()[1])
        await sender.send("a/q", b"confidential")
        with successor.accept()[0] as link:
            seen = link.recv(1000)
    assert b"confidential" not in seen
    assert bytes.fromhex("ab" * 32) not in seen
    await sender.send("a/q", b"more")
    assert list(folder.iterdir()) == []


def test_frames_survive_any_split_and_no_change():
    codec, stream, bodies = FrameCodec(b"s" * 32), bytearray(), []
    whole = codec.encode(b"body")
    for byte in whole + codec.encode(b""):
        stream.append(byte)
        if (body := codec.take_body(stream)) is not None:
            bodies.append(body)
    assert (bodies, stream) == ([b"body", b""], b"")
    for position in range(len(whole)):
        changed = bytearray(whole + bytes(MAX_EVENT_BYTES))
        changed[position] ^= 1
        with pytest.raises(ValueError, match="frame"):
            codec.take_body(changed)
