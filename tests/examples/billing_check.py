"""Checks the billing example at full size: `python -m tests.examples.billing_check`."""

import os
import random
import resource
import tempfile
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from examples.billing.crew import Crew
from examples.billing.ledger import Ledger
from examples.billing.run import admit, run_batch
from examples.billing.transactions import generate
from pubsub import Publisher
from tests.examples.billing_reference import expected_totals, stated_totals
from tests.support.azurite import Azurite
from tests.support.proxy import Proxy
from tests.support.standin import StandIn
from tests.support.waiting import wait_until

EMBEDDED_TARGET = 60
SCENARIOS = ("embedded", "azurite", "embedded-kills", "azurite-kills")


@dataclass
class Result:
    seconds: float
    cpu_seconds: float
    requests: int
    killed: list[str]
    totals_match: bool
    idle_requests: int


class Killer:
    """Kills each stage in turn, at random points, and then the controller during the statements."""

    def __init__(self, crew, size, kills, seed):
        self._crew, self._size, self._chance = crew, size, random.Random(seed)
        self._points = sorted(self._chance.uniform(0.01, 0.8) for _ in range(kills))
        self._at_the_end = bool(kills)
        self.killed = []

    def see(self, status):
        while self._points and status.done + status.dead >= self._points[0] * self._size:
            self._points.pop(0)
            self._kill(("processor", "controller", "initiator")[len(self.killed) % 3])
        if self._at_the_end and status.has_ended:
            self._at_the_end = False
            self._kill("controller")

    def _kill(self, name):
        stage = self._chance.choice([s for s in self._crew.stages if s.name == name])
        stage.process.kill()
        stage.process.join()
        self._crew.revive()
        self.killed.append(name)


def bill(source, folder, settings, *, proxy=None, kills=0, seed=0, quiet=10):
    """Bill a file, let the stages fall asleep, and count their requests for `quiet` seconds."""
    folder.mkdir()
    with patch.dict(os.environ, settings, BILLING_FOLDER=str(folder)):
        began, cpu_before = time.monotonic(), _cpu_seconds()
        with Ledger(folder) as ledger, Publisher() as publisher:
            batch = admit(source, ledger)
            with Crew(processors=2) as crew:
                killer = Killer(crew, batch.size, kills, seed)
                for status in run_batch(batch, publisher, ledger, crew):
                    killer.see(status)
                seconds = time.monotonic() - began
                wait_until(lambda: crew.asleep, timeout=90)
                count = proxy.requests if proxy else lambda: crew.requests + publisher.requests
                requests = count()
                time.sleep(quiet)  # Only time can show that nothing happens.
                idle_requests = count() - requests
                assert crew.asleep and all(stage.process.is_alive() for stage in crew.stages)
        cpu_seconds = _cpu_seconds() - cpu_before
    totals_match = stated_totals(folder) == expected_totals(source)
    return Result(seconds, cpu_seconds, requests, killer.killed, totals_match, idle_requests)


def azure_settings(proxy, standin):
    return standin.env | {
        "WAKEQ_STORAGE": proxy.connection_string,
        "WAKEQ_BUS": standin.connection_string,
        "WAKEQ_TOPIC": f"t{uuid.uuid4().hex[:16]}",
    }


def _cpu_seconds():
    """Of this process and the stages that have ended. The emulators are still running."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _run_scenario(name, source, seed):
    folder, proxy = source.with_name(name), None
    with ExitStack() as services:
        if name.startswith("azurite"):
            proxy = services.enter_context(Proxy(services.enter_context(Azurite())))
            settings = azure_settings(proxy, services.enter_context(StandIn()))
        else:
            settings = dict.fromkeys(["WAKEQ_STORAGE", "WAKEQ_BUS"], str(folder / "queues"))
        return bill(source, folder, settings, proxy=proxy, kills=8 * ("kills" in name), seed=seed)


def main(
    scenarios: Annotated[list[str] | None, typer.Argument(help=", ".join(SCENARIOS))] = None,
    transactions: int = 1_000_000,
    seed: int = 1,
):
    if unknown := set(scenarios or ()) - set(SCENARIOS):
        raise typer.BadParameter(f"{min(unknown)!r} is none of {', '.join(SCENARIOS)}")
    failed = False
    with tempfile.TemporaryDirectory(prefix="billing-") as scratch:
        source = Path(scratch, "transactions.csv")
        generate(source, transactions, seed)
        for name in scenarios or SCENARIOS:
            result = _run_scenario(name, source, seed)
            late = name == "embedded" and result.seconds >= EMBEDDED_TARGET
            passed = result.totals_match and not result.idle_requests and not late
            failed |= not passed
            print(
                f"{'ok' if passed else 'FAILED'} {name}: {result.seconds:.1f} s, "
                f"{result.cpu_seconds:.1f} s of CPU, {result.requests:,} requests, "
                f"{len(result.killed)} kills, totals {'match' if result.totals_match else 'DIFFER'}"
                f", {result.idle_requests} requests while asleep",
                flush=True,
            )
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
