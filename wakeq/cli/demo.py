"""`wakeq demo`: starts a listener and a publisher, and narrates what the listener does.

Both are child processes that run this file, and so is the shop of `--ui`. Each ends when its
standard input does, and the listener prints its state as JSON Lines.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from listener import Listener
from pubsub import Publisher, Queue
from triggers._runtime.text import counted
from triggers.events import MAX_COVER
from wakeq.cli import demo_shop, output
from wakeq.cli.shared import AsJson, CommandError, start_logging
from wakeq.cli.ui import Port, serve_dashboard

_BURST = 1500
_IDLE_TIME = 2.0
_TIMEOUT = 60
_COLOURS = {"asleep": "blue", "working": "green", "watching": "yellow", "starting": "dim"}
_HANDLER_TIME = 0.02
_REPORT_EVERY = 0.02

Report = dict[str, Any]

orders = Queue("orders", dict[str, float])


def demo(
    ui: Annotated[
        bool, typer.Option("--ui", help="Serve the dashboard of a small shop, with live work.")
    ] = False,
    port: Port = 0,
    as_json: AsJson = False,
) -> None:
    """Watch a listener sleep, wake, drain and sleep again.

    It runs a real listener and a real publisher, each in its own process, on the embedded store
    in a temporary folder. It needs no settings, and takes under 20 seconds. With --ui, it runs
    until it is interrupted.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith("WAKEQ_")]:
        del os.environ[name]
    if ui:
        if as_json:
            raise typer.BadParameter("--ui prints no JSON; give one or the other")
        _serve_shop(port)
        return
    console = output.console()
    console.quiet = as_json
    with (
        tempfile.TemporaryDirectory(prefix="wakeq-demo-") as folder,
        _process("listener", folder) as listener,
        _process("publisher", folder) as publisher,
        Live(console=console, transient=True, auto_refresh=False) as live,
    ):
        results = _Demo(listener, publisher, live).run()
    if as_json:
        output.print_json(results)


def _serve_shop(port: int) -> None:
    start_logging(None)
    with (
        tempfile.TemporaryDirectory(prefix="wakeq-demo-") as folder,
        _process("shop", folder) as shop,
    ):
        output.say(f"A small shop takes orders in process {shop.pid}, and some of its work fails.")
        output.say(f"Its jobs are in the queue reports, from {demo_shop.FIRST_JOB} on.")
        serve_dashboard(demo_shop.make_app(folder), port)


@contextlib.contextmanager
def _process(role: str, folder: str) -> Iterator["subprocess.Popen[bytes]"]:
    command = [sys.executable, "-P", "-m", "wakeq.cli.demo", role, folder]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as child:
        try:
            yield child
        finally:
            child.kill()  # Its folder is about to be deleted, so it has nothing to finish.


class _Demo:
    def __init__(
        self, listener: "subprocess.Popen[bytes]", publisher: "subprocess.Popen[bytes]", live: Live
    ) -> None:
        self._listener, self._publisher, self._live = listener, publisher, live
        self._began = self._drawn = time.monotonic()
        self._latest: Report = {}
        self._published = 0
        self._caption: Callable[[], str] = lambda: ""

    def run(self) -> dict[str, object]:
        pids = f"{self._listener.pid} and {self._publisher.pid}"
        self._narrate("starting", f"A listener and a publisher, as processes {pids}.")
        self._until(lambda report: report["link"] == "up")
        cover_ends = time.monotonic() + MAX_COVER
        self._narrate(
            "working", f"A new listener may have missed a trigger: it polls for {MAX_COVER:g} s."
        )
        self._caption = lambda: f"first sleep in {max(0, cover_ends - time.monotonic()):.0f} s"
        self._until(lambda report: report["state"] == "asleep")
        self._narrate(
            "asleep", f"That took {self._latest['requests']} requests. Now it has no workers."
        )
        idle_requests = self._count_idle_requests(_IDLE_TIME)

        self._publish(1)
        wake_up = self._until(lambda report: report["wake_up"] is not None)["wake_up"] * 1000
        self._narrate(
            "working", f"One item and its trigger: publish to handler in {wake_up:.1f} ms."
        )
        began = time.monotonic()
        self._publish(_BURST)
        self._narrate("working", f"{_BURST:,} more items follow, each 20 ms of work.")
        self._drain()
        took = time.monotonic() - began
        self._narrate(
            "working",
            f"Drained in {took:.1f} s, on {counted(self._latest['triggers'], 'trigger')} in all.",
        )
        self._until(lambda report: report["state"] == "asleep")
        self._narrate("asleep", "The workers have left, and the queue's count is 0.")
        idle_requests += self._count_idle_requests(_IDLE_TIME / 4)
        self._live.console.print(
            f"\nWake-up {wake_up:.1f} ms, {self._latest['handled']:,} items handled, "
            f"{counted(idle_requests, 'storage request')} while asleep.",
            style="bold",
        )
        return {"wake_up_ms": round(wake_up, 2), "requests_while_asleep": idle_requests} | {
            name: self._latest[name] for name in ("handled", "peak_workers", "triggers")
        }

    def _count_idle_requests(self, seconds: float) -> int:
        before, ends = int(self._latest["requests"]), time.monotonic() + seconds
        self._caption = lambda: f"{self._latest['requests'] - before} requests since it fell asleep"
        requests: int = self._until(lambda _: time.monotonic() >= ends)["requests"] - before
        self._caption = lambda: ""
        self._narrate("asleep", f"{counted(requests, 'storage request')} in {seconds:g} s.")
        return requests

    def _drain(self) -> None:
        peak = self._latest["peak_workers"]
        while self._latest["handled"] < self._published:
            self._read_report()
            if self._latest["peak_workers"] > peak:
                peak = self._latest["peak_workers"]
                self._narrate("working", f"Workers rise with the depth, to {peak}.")

    def _publish(self, items: int) -> None:
        assert self._publisher.stdin
        self._published += items
        os.write(self._publisher.stdin.fileno(), b"%d\n" % items)

    def _until(self, condition: Callable[[Report], bool]) -> Report:
        while not condition(self._read_report()):
            pass
        return self._latest

    def _read_report(self) -> Report:
        assert self._listener.stdout
        line, now = self._listener.stdout.readline(), time.monotonic()
        if not line or self._publisher.poll() is not None:
            raise CommandError("A process of the demo ended early; any error is above")
        if now - self._began > _TIMEOUT:
            raise CommandError(f"The demo did not finish in {_TIMEOUT} s")
        self._latest.update(json.loads(line))
        if now - self._drawn > 0.06 and self._live.console.is_interactive:
            self._drawn = now
            self._live.update(self._panel(), refresh=True)
        return self._latest

    def _narrate(self, state: str, sentence: str) -> None:
        clock = (f"{time.monotonic() - self._began:4.1f}s ", "dim")
        self._live.console.print(Text.assemble(clock, (f"{state:9}", _COLOURS[state]), sentence))

    def _panel(self) -> Group:
        report, grid = self._latest, Table.grid(padding=(0, 2))
        state = Text(report["state"].upper(), f"bold {_COLOURS[report['state']]}")
        grid.add_row("State", Text.assemble(state, (f"  {self._caption()}", "dim")))
        grid.add_row(
            "Workers", Text(f"{report['active_workers']} {'#' * report['active_workers']}")
        )
        grid.add_row("Storage requests", f"{report['requests']:,}")
        grid.add_row("Triggers", f"{report['triggers']:,}")
        grid.add_row("Handled", f"{report['handled']:,} of {self._published:,}")
        grid.add_row("", ProgressBar(_BURST + 1, report["handled"], width=40))
        return Group("", grid)


def _report(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def _run_listener(folder: str) -> None:
    app = Listener(storage=folder, bus=folder, max_idle=0.5, shutdown_timeout=1)
    latencies: list[float] = []

    @app.on(orders)
    async def handle(order: dict[str, float]) -> None:
        latencies.append(time.time() - order["published"])
        await asyncio.sleep(_HANDLER_TIME)

    def report_state() -> None:
        while True:
            _report(
                **asdict(app[orders].query_state()), wake_up=latencies[0] if latencies else None
            )
            time.sleep(_REPORT_EVERY)

    _run_until_input_ends(app, beside=report_state)


def _run_shop(folder: str) -> None:
    logging.disable()  # Its failures are meant, and the dashboard shows them.
    _run_until_input_ends(demo_shop.make_app(folder), beside=lambda: demo_shop.take_orders(folder))


def _run_until_input_ends(app: Listener, *, beside: Callable[[], None]) -> None:
    def stop_at_end_of_input() -> None:
        sys.stdin.read()
        app.stop()

    for work in beside, stop_at_end_of_input:
        threading.Thread(target=work, daemon=True).start()
    app.run()


def _run_publisher(folder: str) -> None:
    """Publishes one item at the first line of input. The second line says how many more."""
    with Publisher(storage=folder, bus=folder) as publisher:
        # Connect first, so that the time of the first item is the wake-up alone.
        publisher.publish(Queue("warm-up"), {})
        orders.codec.encode({})
        sys.stdin.readline()
        publisher.publish(orders, {"published": time.time()})
        burst = int(sys.stdin.readline() or 0)
        publisher.notify(orders, payload_size=burst, cover=1)
        publisher.publish_many(
            orders, ({"published": time.time()} for _ in range(burst)), pack=False
        )
        sys.stdin.read()


if __name__ == "__main__":
    roles = {"listener": _run_listener, "publisher": _run_publisher, "shop": _run_shop}
    roles[sys.argv[1]](sys.argv[2])
