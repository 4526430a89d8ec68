"""Where a chaos run's items go, and how each place can be broken.

A fault is a context manager: it lasts from entry to exit.
"""

import contextlib
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

from pubsub.stores.sqlite.database import FILE_NAME
from tests.support.azurite import Azurite
from tests.support.proxy import Proxy
from tests.support.standin import StandIn


class Backend(NamedTuple):
    env: dict[str, str]
    bus_outages: list[Callable]
    storage_fault: Callable
    shares_a_lock: bool = False
    """Whether a frozen process can keep all the others from storage."""


@contextlib.contextmanager
def _between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


@contextlib.contextmanager
def azure(folder, rng):
    with Azurite() as azurite, Proxy(azurite) as proxy, StandIn() as bus:

        def restart():
            return _between(bus.kill, bus.start)

        def freeze():
            return _between(bus.freeze, bus.thaw)

        def freeze_and_lose_subscriptions():
            return _between(bus.freeze, lambda: (bus.delete_subscription(), bus.thaw()))

        def fail_requests():
            rate, seed = rng.choice([0.05, 0.3, 1]), rng.random()
            return _between(lambda: proxy.fail_randomly(rate, seed), proxy.heal)

        env = {"WAKEQ_STORAGE": proxy.connection_string, "WAKEQ_BUS": bus.connection_string}
        outages = [restart, freeze, restart, freeze_and_lose_subscriptions]
        yield Backend(env | bus.env, outages, fail_requests)


@contextlib.contextmanager
def embedded(folder, rng):
    store = folder / "store"

    def delete_registrations():
        for registration in store.glob("bus/*/*.json"):
            registration.unlink(missing_ok=True)

    def lose_registrations():
        return _between(delete_registrations, delete_registrations)

    @contextlib.contextmanager
    def hold_lock():
        with contextlib.closing(sqlite3.connect(store / FILE_NAME, timeout=1)) as database:
            with contextlib.suppress(sqlite3.OperationalError):  # A paused process holds it.
                database.execute("BEGIN IMMEDIATE")
            yield

    env = {"WAKEQ_STORAGE": str(store), "WAKEQ_BUS": ""}
    yield Backend(env, [lose_registrations], hold_lock, shares_a_lock=True)


BACKENDS = {"azure": azure, "embedded": embedded}
