"""Directs `wakeq demo`, and tells what its listener reports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from triggers.events import MAX_COVER
from wakeq.cli import output
from wakeq.cli.shared import Failure, counted

_BURST = 1500
_NAP = 2.0
_TIMEOUT = 60
_COLOURS = {"asleep": "blue", "working": "green", "watching": "yellow", "starting": "dim"}

Report = dict[str, Any]


def run_demo(*, as_json: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = output.console()
    console.quiet = as_json
    with (
        tempfile.TemporaryDirectory(prefix="wakeq-demo-") as folder,
        _process("listener", folder) as listener,
        _process("publisher", folder) as publisher,
        Live(console=console, transient=True, auto_refresh=False) as live,
    ):
        results = _Show(listener, publisher, live).play()
    if as_json:
        output.print_json(results)


@contextlib.contextmanager
def _process(role: str, folder: str) -> Iterator["subprocess.Popen[bytes]"]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("WAKEQ_")}
    command = [sys.executable, "-P", "-m", "wakeq.cli.demo_cast", role, folder]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=env, start_new_session=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()  # Its folder is about to go, so there is nothing to finish.


class _Show:
    def __init__(
        self, listener: "subprocess.Popen[bytes]", publisher: "subprocess.Popen[bytes]", live: Live
    ) -> None:
        self._listener, self._publisher, self._live = listener, publisher, live
        self._began = self._drawn = time.monotonic()
        self._now: Report = {}
        self._published = 0
        self._caption: Callable[[], str] = lambda: ""

    def play(self) -> dict[str, object]:
        pids = f"{self._listener.pid} and {self._publisher.pid}"
        self._tell("starting", f"A listener and a publisher, as processes {pids}.")
        self._until(lambda now: now["link"] == "up")
        cover_ends = time.monotonic() + MAX_COVER
        self._tell(
            "working", f"A new listener may have missed a trigger: it polls for {MAX_COVER:g} s."
        )
        self._caption = lambda: f"first sleep in {max(0, cover_ends - time.monotonic()):.0f} s"
        self._until(lambda now: now["state"] == "asleep")
        self._tell("asleep", f"That took {self._now['requests']} requests. Now it has no workers.")
        idle_requests = self._nap(_NAP)

        self._publish(1)
        wake_up = self._until(lambda now: now["wake_up"] is not None)["wake_up"] * 1000
        self._tell("working", f"One item and its trigger: publish to handler in {wake_up:.1f} ms.")
        began = time.monotonic()
        self._publish(_BURST)
        self._tell("working", f"{_BURST:,} more items follow, each 20 ms of work.")
        self._drain()
        took = time.monotonic() - began
        self._tell(
            "working",
            f"Drained in {took:.1f} s, on {counted(self._now['triggers'], 'trigger')} in all.",
        )
        self._until(lambda now: now["state"] == "asleep")
        self._tell("asleep", "The workers have left, and the queue's count is 0.")
        idle_requests += self._nap(_NAP / 4)
        self._live.console.print(
            f"\nWake-up {wake_up:.1f} ms, {self._now['handled']:,} items handled, "
            f"{counted(idle_requests, 'storage request')} while asleep.",
            style="bold",
        )
        return {"wake_up_ms": round(wake_up, 2), "requests_while_asleep": idle_requests} | {
            name: self._now[name] for name in ("handled", "peak_workers", "triggers")
        }

    def _nap(self, seconds: float) -> int:
        before, ends = int(self._now["requests"]), time.monotonic() + seconds
        self._caption = lambda: f"{self._now['requests'] - before} requests since it fell asleep"
        requests: int = self._until(lambda _: time.monotonic() >= ends)["requests"] - before
        self._caption = lambda: ""
        self._tell("asleep", f"{counted(requests, 'storage request')} in {seconds:g} s.")
        return requests

    def _drain(self) -> None:
        peak = self._now["peak_workers"]
        while self._now["handled"] < self._published:
            self._read_report()
            if self._now["peak_workers"] > peak:
                peak = self._now["peak_workers"]
                self._tell("working", f"Workers rise with the depth, to {peak}.")

    def _publish(self, items: int) -> None:
        assert self._publisher.stdin
        self._published += items
        os.write(self._publisher.stdin.fileno(), b"%d\n" % items)

    def _until(self, holds: Callable[[Report], bool]) -> Report:
        while not holds(self._read_report()):
            pass
        return self._now

    def _read_report(self) -> Report:
        assert self._listener.stdout
        line, now = self._listener.stdout.readline(), time.monotonic()
        if not line or self._publisher.poll() is not None:
            raise Failure("A process of the demo ended early; any error is above")
        if now - self._began > _TIMEOUT:
            raise Failure(f"The demo did not finish in {_TIMEOUT} s")
        self._now.update(json.loads(line))
        if now - self._drawn > 0.06 and self._live.console.is_interactive:
            self._drawn = now
            self._live.update(self._panel(), refresh=True)
        return self._now

    def _tell(self, state: str, sentence: str) -> None:
        clock = (f"{time.monotonic() - self._began:4.1f}s ", "dim")
        self._live.console.print(Text.assemble(clock, (f"{state:9}", _COLOURS[state]), sentence))

    def _panel(self) -> Group:
        now, grid = self._now, Table.grid(padding=(0, 2))
        state = Text(now["state"].upper(), f"bold {_COLOURS[now['state']]}")
        grid.add_row("State", Text.assemble(state, (f"  {self._caption()}", "dim")))
        grid.add_row("Workers", Text(f"{now['active_workers']} {'#' * now['active_workers']}"))
        grid.add_row("Storage requests", f"{now['requests']:,}")
        grid.add_row("Triggers", f"{now['triggers']:,}")
        grid.add_row("Handled", f"{now['handled']:,} of {self._published:,}")
        grid.add_row("", ProgressBar(_BURST + 1, now["handled"], width=40))
        return Group("", grid)
