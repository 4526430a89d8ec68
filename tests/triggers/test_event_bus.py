"""`EventBus` and `AsyncEventBus`, and the settings that choose their bus."""

import asyncio
import gc
import os
import queue
import subprocess
import sys
from pathlib import Path

import pytest

from tests.triggers.recording import Deployed, RecordingObserver, Scaled, trigger, until
from triggers import AsyncEventBus, ConfigurationError, EventBus, MemoryBus
from triggers.local import LocalBusAddress
from triggers.settings import choose_bus

KEY = "c2VjcmV0/c2VjcmV0="
CONNECTION = f"Endpoint=sb://bus.invalid/;SharedAccessKeyName=root;SharedAccessKey={KEY}"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for variable in ("WAKEQ_BUS", "WAKEQ_TOPIC"):
        monkeypatch.delenv(variable, raising=False)


def test_a_blocking_observer_may_publish(tmp_path):
    received = queue.SimpleQueue()
    with EventBus(tmp_path) as bus:
        bus.subscribe(received.put, Scaled)
        bus.subscribe(lambda event: bus.publish(Scaled(replicas=event.version)), Deployed)
        bus.publish(Deployed(version=4))
        assert received.get(timeout=30) == Scaled(replicas=4)


def test_observers_outlive_the_variable_that_held_their_bus():
    address, received = MemoryBus(), queue.SimpleQueue()
    EventBus(address).subscribe(received.put)
    gc.collect()
    EventBus(address).publish(trigger())
    assert received.get(timeout=30) == trigger()


async def test_a_new_observer_costs_the_others_no_event(tmp_path, caplog):
    deploys, triggers = RecordingObserver(), RecordingObserver()
    async with AsyncEventBus(tmp_path) as bus:
        await bus.subscribe(deploys, Deployed)
        joining = asyncio.gather(bus.subscribe(print, Scaled), bus.subscribe(triggers))
        for version in range(50):
            await bus.publish(Deployed(version=version))
        await joining
        await bus.publish(trigger())
        await until(lambda: triggers.events and len(deploys.events) == 50)
    assert [event.version for event in deploys.events] == list(range(50))
    assert caplog.messages == []


async def test_observers_of_one_type_share_a_subscription(tmp_path):
    async with AsyncEventBus(tmp_path) as bus:
        await asyncio.gather(*(bus.subscribe(RecordingObserver(), Deployed) for _ in range(5)))
        assert len(list(tmp_path.glob("bus/*/*"))) == 1


async def test_closing_completes_observers_once_and_refuses_further_use():
    recorder = RecordingObserver()
    async with AsyncEventBus(MemoryBus()) as bus:
        await bus.subscribe(recorder)
        await bus.publish(trigger())
    await bus.close()
    assert (recorder.events, recorder.completions) == ([trigger()], 1)
    for call in (bus.publish(trigger()), bus.subscribe(recorder)):
        with pytest.raises(RuntimeError, match="closed"):
            await call


async def test_subscribing_raises_a_configuration_error_and_works_once_it_is_fixed(tmp_path):
    (tmp_path / "bus").touch()
    async with AsyncEventBus(tmp_path) as bus:
        with pytest.raises(ConfigurationError, match="Name a folder"):
            await bus.subscribe(print)
        (tmp_path / "bus").unlink()
        assert not (await bus.subscribe(print)).disposed


async def test_observers_are_told_of_a_bus_that_fails_for_good():
    revoked, recorder = asyncio.Event(), RecordingObserver()

    class Revocable(MemoryBus):
        async def subscribe(self, subjects, receiver):
            receiver.on_link_up()
            await revoked.wait()
            raise ConfigurationError("the key was revoked")

    async with AsyncEventBus(Revocable()) as bus:
        await bus.subscribe(recorder)
        revoked.set()
        await until(lambda: recorder.errors)
    assert ([str(error) for error in recorder.errors], recorder.completions) == (
        ["the key was revoked"],
        0,
    )


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_bus_crosses_a_fork_and_unsubscribes_quietly_at_exit(tmp_path):
    code = """
import os, queue, sys
from triggers import CloudQueueWorkDetectedTriggerEvent as Trigger, EventBus
bus, received = EventBus(sys.argv[1]), queue.SimpleQueue()
bus.subscribe(received.put)
def send_trigger(name):
    bus.publish(Trigger(storage_account="a", queue_name=name))
send_trigger("before")
print(received.get().queue_name, flush=True)
if (pid := os.fork()) == 0:
    send_trigger("child")
    sys.exit()
os.waitpid(pid, 0)
print(received.get().queue_name)
send_trigger("after")
print(received.get().queue_name)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code, tmp_path]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["before", "child", "after"], "")
    assert list(tmp_path.glob("bus/*/*")) == []


@pytest.mark.parametrize("spelling", ["./data", "data/", ' "./data"\n', Path("data")])
def test_a_folder_selects_the_local_bus(spelling, tmp_path):
    assert choose_bus(spelling) == LocalBusAddress(tmp_path.resolve() / "data", "wakeq-triggers")


def test_arguments_override_the_environment_which_overrides_the_default(monkeypatch, tmp_path):
    assert choose_bus(None, default_folder=tmp_path).folder == tmp_path.resolve()
    monkeypatch.setenv("WAKEQ_BUS", "NONE")
    monkeypatch.setenv("WAKEQ_TOPIC", "Staging")
    assert choose_bus(None, default_folder=tmp_path) is None
    assert choose_bus("./data").topic == "staging"
    assert choose_bus("./data", topic="mine").topic == "mine"


def test_a_connection_string_or_a_host_selects_service_bus():
    class Credential:
        def get_token(self, *scopes): ...

    assert choose_bus(CONNECTION).host == "bus.invalid"
    assert KEY not in repr(choose_bus(CONNECTION))
    by_host = choose_bus("sb://Name.servicebus.invalid/", credential=Credential())
    assert by_host.host == "name.servicebus.invalid"


@pytest.mark.parametrize(
    "value", [None, "", "mybus", "none", 5, "$BUS/x", f"SharedAccessKey={KEY}", f"./{CONNECTION}"]
)
def test_a_mistyped_bus_is_an_error_and_never_a_folder(value, tmp_path):
    with pytest.raises(ConfigurationError) as raised:
        EventBus(value)
    assert KEY not in str(raised.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("topic", ["../up", "a/b", "-a", "a b", "x" * 261])
def test_a_bad_topic_is_refused_with_the_rule(topic):
    with pytest.raises(ConfigurationError, match="no topic name"):
        choose_bus("./data", topic=topic)
