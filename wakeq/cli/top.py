"""`wakeq top`: shows each queue's depth, dead letters and triggers."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from rich.console import Group
from rich.live import Live
from rich.text import Text

from listener.options import ReadOptions
from listener.rules.wake import Found, State, Step, Wake
from pubsub import AsyncAdmin, Depth, Queue
from pubsub.connection import Connection
from pubsub.settings import Settings, read_settings
from triggers import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, Unavailable
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.lifecycle import Lifecycle, run_until_signalled
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers._runtime.text import printable
from triggers.observers import ObserverSet
from triggers.router import TriggerRouter, WakeEvent
from wakeq.cli import output
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    counted,
    load_app,
    named_queue,
    require_scheduled,
    require_store,
)

_FRAME = 0.1
_FIGURES = {
    "messages": ">Messages",
    "items": ">~Items",
    "scheduled": ">Scheduled",
    "dead_letters": ">Dead",
    "shards": ">Shards",
}
_DEPTH_HEADINGS = ["Queue", *_FIGURES.values()]
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 8.0  # Seconds between the counts of one queue.
_READ_OPTIONS = ReadOptions(idle=Backoff(_SHORTEST_WAIT, _LONGEST_WAIT))
_TIMER_SLACK = 0.001  # A timer may fire slightly early.


def top(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="QUEUE|MODULE:APP",
            help="What to show.  [default: each queue that gets a trigger]",
        ),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Count now, print and exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Watch depths, dead letters and triggers, live.

    It follows the bus, so watching empty queues costs no storage requests. When piped, it prints
    again at each change.
    """
    specs = [name for name in names or () if ":" in name or name.endswith(".py")]
    apps = list(map(load_app, specs))
    queues = [named_queue(name).name for name in names or () if name not in specs]
    queues += [each.queue.name for app in apps for each in app.describe().queues]
    options = apps[0].describe().arguments if apps else {}
    options["create"] = True  # Use a temporary subscription, so as not to take the app's triggers.
    if once:
        options["bus"] = "none"
    settings = read_settings(**options)
    if not (queues or settings.bus):
        raise CommandError("Name the queues: with --once, or with no bus, no trigger can name them")
    queues = list(dict.fromkeys(queues))
    if once:
        require_store(settings.storage)
        asyncio.run(_print_once(settings, queues, as_json))
    else:
        view = TopView(settings, queues, as_json=as_json)
        run_until_signalled(view.serve, view.stop)


async def _print_once(settings: Settings, queues: list[str], as_json: bool) -> None:
    async with AsyncAdmin(storage=settings.storage, bus="none", records=settings.records) as admin:
        depths = await all_of([_depth_of_existing(admin, name, settings) for name in queues])
    rows = [{"queue": name} | asdict(depth) for name, depth in zip(queues, depths, strict=True)]
    if as_json:
        output.print_json({"queues": rows})
    else:
        output.console().print(output.table(_DEPTH_HEADINGS, map(_depth_cells, rows)))


def _depth_cells(row: dict[str, Any]) -> list[Any]:
    name = f"{row['queue']} (paused)" if row.get("paused") else row["queue"]
    return [name, *(row.get(figure, "?") for figure in _FIGURES)]


async def _depth_of_existing(admin: AsyncAdmin, name: str, settings: Settings) -> Depth:
    if not await admin.shards(Queue(name), patience=FIRST_ANSWER):
        require_scheduled(name, await admin.scheduled(Queue(name), 1) if settings.records else None)
    return await admin.depth(Queue(name))


class DepthMonitor:
    """Keeps one queue's depth up to date. It wakes and sleeps by a listener's rule."""

    def __init__(self, admin: AsyncAdmin, queue: Queue[Any], on_change: Callable[[], None]) -> None:
        self._admin, self._queue, self._on_change = admin, queue, on_change
        self._wake = Wake(_READ_OPTIONS, 1, lease=_LONGEST_WAIT, poll=None, now=monotonic())
        self._woken = Signal()
        self.depth: Depth | None = None
        self.problem = ""
        self.triggers = 0
        self.latest_trigger = "-"

    @property
    def at_rest(self) -> bool:
        return self._wake.state is State.ASLEEP

    def on_event(self, event: WakeEvent, at: float) -> None:
        if isinstance(event, LinkUp):
            self._wake.link_up(at)
        elif isinstance(event, LinkDown):
            self._wake.link_down(at)
        else:
            self.triggers += 1
            self.latest_trigger = time.strftime("%H:%M:%S")
            # A timer is deleted just after its message's trigger, so count a little later too.
            cover = max(event.cover, _SHORTEST_WAIT if self.depth and self.depth.timers else 0)
            # Changed records wake no listener, but they do change the depth.
            as_work = {"cover": cover, "timer_in": None, "state_changed": False}
            self._wake.trigger(event.model_copy(update=as_work), at)
            self._wake.start(at)  # Delayed work is part of the depth, so count that at once too.
        self._woken.notify()

    async def run(self) -> None:
        wake = self._wake
        while True:
            # A listener would read here. Reporting every read as empty leaves only the counts.
            while wake.to_read:
                wake.end_read(wake.begin_read(monotonic()), Found.NOTHING, monotonic())
            if wake.state is State.WORKING:
                wake.workers_left()
            step = wake.step(monotonic())
            if step is Step.COUNT:
                await all_of([self._count(), asyncio.sleep(_SHORTEST_WAIT)])
            elif step is not Step.READ:
                await self._woken.wait(step + _TIMER_SLACK if step < math.inf else None)

    async def _count(self) -> None:
        request = self._wake.begin_count(monotonic())
        try:
            depth = await self._admin.depth(self._queue)
        except Unavailable as error:
            self.problem = str(error)
            self._wake.end_count(request, None, monotonic())
        else:
            # Timers, and a paused queue that has stopped changing, wait for their next trigger.
            changed = depth != self.depth
            moving = depth.messages - depth.timers if changed or not depth.paused else 0
            self._wake.end_count(request, [moving], monotonic())
            if moving and changed:
                self._wake.start(monotonic())  # Do not back off while the depth is changing.
            self.depth, self.problem = depth, ""
        self._on_change()


class TopView:
    """Follows the bus, keeps a `DepthMonitor` for each queue, and draws them at each change."""

    def __init__(self, settings: Settings, queues: list[str], *, as_json: bool) -> None:
        self._settings, self._named_queues, self._as_json = settings, queues, as_json
        self._monitors: dict[str, DepthMonitor] = {}
        self._requests: Counter[str] = Counter()
        self._link = "connecting" if settings.bus else "none"
        self._link_problem = ""
        self._link_up_at = -math.inf
        self._stale = asyncio.Event()
        self._lifecycle = Lifecycle()
        self._tasks = Tasks(self._lifecycle.fail)

    def stop(self) -> None:
        self._lifecycle.stop()

    async def serve(self) -> None:
        connection = Connection(self._settings, self._requests)
        self._admin = AsyncAdmin.borrowing(connection)
        router = TriggerRouter(connection.bus, ObserverSet(), self._lifecycle.fail, self._on_event)
        try:
            self._tasks.spawn(self._keep_drawing())
            for name in self._named_queues:
                self._add_queue(name)
            router.start()
            await self._lifecycle.wait()
        finally:
            await router.close()
            await self._tasks.cancel()
            await connection.close()
        self._lifecycle.raise_failure()

    def _add_queue(self, name: str) -> None:
        monitor = self._monitors[name] = DepthMonitor(self._admin, Queue(name), self._stale.set)
        if self._link == "up":
            monitor.on_event(LinkUp(), self._link_up_at)
        self._tasks.spawn(monitor.run())

    def _on_event(self, event: BaseModel) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            if event.storage_account != self._settings.storage.account:
                return
            if not self._named_queues and event.queue_name not in self._monitors:
                with contextlib.suppress(ValueError):  # A trigger may hold an invalid queue name.
                    self._add_queue(Queue(event.queue_name).name)
            if monitor := self._monitors.get(event.queue_name):
                monitor.on_event(event, monotonic())
        elif isinstance(event, LinkUp | LinkDown):
            if isinstance(event, LinkUp):
                self._link, self._link_problem, self._link_up_at = "up", "", monotonic()
            else:
                self._link, self._link_problem = "down", event.reason
            for monitor in self._monitors.values():
                monitor.on_event(event, monotonic())
        self._stale.set()

    async def _keep_drawing(self) -> None:
        with self._screen() as draw:
            while True:
                self._stale.clear()
                draw()
                await asyncio.sleep(_FRAME)
                await self._stale.wait()

    @contextlib.contextmanager
    def _screen(self) -> Iterator[Callable[[], None]]:
        console = output.console()
        if console.is_interactive and not self._as_json:
            with Live(console=console, auto_refresh=False) as live:
                yield lambda: live.update(self._render(), refresh=True)
            return
        printed = None

        def print_if_changed() -> None:
            nonlocal printed
            snapshot = self._snapshot()
            if snapshot != printed:
                printed = snapshot
                if self._as_json:
                    output.print_json(snapshot | {"requests": self._requests.total()})
                else:
                    console.print(self._render(), "")

        yield print_if_changed

    def _snapshot(self) -> dict[str, Any]:
        queues = [
            {"queue": name}
            | (asdict(monitor.depth) if monitor.depth else {})
            | {"triggers": monitor.triggers, "at_rest": monitor.at_rest}
            for name, monitor in sorted(self._monitors.items())
        ]
        reported = [self._link_problem, *(each.problem for each in self._monitors.values())]
        problems = [problem for problem in reported if problem]
        return {"link": self._link, "problems": problems, "queues": queues}

    def _render(self) -> Group:
        snapshot = self._snapshot()
        link = {
            "up": Text("following the bus", "green"),
            "connecting": Text("connecting to the bus", "yellow"),
            "down": Text("the bus link is down: polling", "red"),
            "none": Text("no bus: polling", "yellow"),
        }[self._link]
        requests = counted(self._requests.total(), "storage request")
        heading = Text.assemble(
            (self._settings.storage.account, "bold"), "  ", link, f"  {requests}"
        )
        rows = [
            [
                *_depth_cells(row),
                row["triggers"],
                self._monitors[row["queue"]].latest_trigger,
                Text("at rest", "dim") if row["at_rest"] else "running",
            ]
            for row in snapshot["queues"]
        ]
        headings = [*_DEPTH_HEADINGS, ">Triggers", "Latest", "Counts"]
        body = output.table(headings, rows) if rows else Text("A queue appears at its next trigger")
        return Group(
            heading, body, *(Text(printable(text), "red") for text in snapshot["problems"])
        )
