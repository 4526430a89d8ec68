"""`wakeq top`: shows each queue's depth, dead letters and triggers."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from rich.console import Group
from rich.live import Live
from rich.text import Text

from pubsub import AsyncAdmin, Depth, Queue
from pubsub.connection import Connection
from pubsub.settings import Settings, read_settings
from triggers import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, Unavailable
from triggers._runtime.clock import monotonic
from triggers._runtime.lifecycle import run_until_signalled
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers._runtime.text import printable
from triggers.channel import Reception
from triggers.events import MAX_COVER
from triggers.observers import ObserverSet
from wakeq.cli import output
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    counted,
    load_app,
    named_queue,
    no_queue,
    require_store,
)

_FRAME = 0.1
_HEADINGS = ["Queue", ">Messages", ">~Items", ">Dead", ">Shards", ">Triggers", "Latest", "Counts"]
_SHORTEST, _LONGEST = 1.0, 8.0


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
    view = TopView(settings, queues, as_json=as_json)
    if once:
        require_store(settings.storage)
        asyncio.run(view.show_once())
    else:
        run_until_signalled(view.show_live, view.stop)


async def _depth_of_existing(admin: AsyncAdmin, name: str) -> Depth:
    if not await admin.shards(Queue(name), patience=FIRST_ANSWER):
        raise no_queue(name)
    return await admin.depth(Queue(name))


class TopView:
    def __init__(self, settings: Settings, queues: list[str], *, as_json: bool) -> None:
        self._settings, self._as_json = settings, as_json
        self._gauges = {name: Gauge() for name in queues}
        self._learns_queues = not queues
        self._latest_trigger: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        self._counting: set[str] = set()
        self._requests: Counter[str] = Counter()
        self._link = "connecting" if settings.bus else "none"
        self._changed = Signal()
        self._stale = True
        self._stopping = False
        self._failure: BaseException | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def stop(self) -> None:
        self._stopping = True
        call_on(self._loop, self._changed.notify)

    async def show_once(self) -> None:
        async with AsyncAdmin(storage=self._settings.storage, bus="none") as admin:
            depths = await all_of([_depth_of_existing(admin, name) for name in self._gauges])
        rows = [{"queue": n} | asdict(d) for n, d in zip(self._gauges, depths, strict=True)]
        if self._as_json:
            output.print_json({"queues": rows})
        else:
            output.console().print(output.table(_HEADINGS[:5], [[*row.values()] for row in rows]))

    async def show_live(self) -> None:
        self._loop = asyncio.get_running_loop()
        connection, tasks = Connection(self._settings, self._requests), Tasks(self._fail)
        admin = AsyncAdmin.borrowing(connection)
        if connection.channel:
            audience = ObserverSet()
            audience.subscribe(self._hear, CloudQueueWorkDetectedTriggerEvent, LinkUp, LinkDown)
            tasks.spawn(Reception(connection.channel.bus, audience).run())
        try:
            with self._screen() as draw:
                while not self._stopping:
                    wait = self._start_counts(admin, tasks)
                    if self._stale:
                        self._stale = False
                        draw()
                        await asyncio.sleep(_FRAME)
                    else:
                        await self._changed.wait(wait if wait < math.inf else None)
        finally:
            await tasks.cancel()
            await connection.close()
        if self._failure:
            raise self._failure

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stop()

    def _note_change(self) -> None:
        self._stale = True
        self._changed.notify()

    async def _hear(self, event: BaseModel) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            name = event.queue_name
            if event.storage_account != self._settings.storage.account:
                return
            if self._learns_queues and name not in self._gauges:
                with contextlib.suppress(ValueError):  # Anyone on the topic can name anything.
                    self._gauges[Queue(name).name] = Gauge()
            if gauge := self._gauges.get(name):
                gauge.trigger(event.cover, monotonic())
                self._latest_trigger[name] = time.strftime("%H:%M:%S")
        else:
            self._link = "down" if isinstance(event, LinkDown) else "up"
            self._problems["the bus"] = event.reason if isinstance(event, LinkDown) else ""
            for gauge in self._gauges.values():
                gauge.link_changed(monotonic())
        self._note_change()

    def _start_counts(self, admin: AsyncAdmin, tasks: Tasks) -> float:
        """Gives the time until the next count is due."""
        now, soonest = monotonic(), math.inf
        for name, gauge in self._gauges.items():
            if name not in self._counting:
                if gauge.count_at <= now:
                    gauge.begin_count(now)
                    self._counting.add(name)
                    tasks.spawn(self._count(admin, name))
                soonest = min(soonest, gauge.count_at)
        return soonest - now

    async def _count(self, admin: AsyncAdmin, name: str) -> None:
        try:
            depth, self._problems[name] = await admin.depth(Queue(name)), ""
        except Unavailable as error:
            depth, self._problems[name] = None, str(error)
        self._gauges[name].end_count(depth, link_is_up=self._link == "up", now=monotonic())
        self._counting.remove(name)
        self._note_change()

    @contextlib.contextmanager
    def _screen(self) -> Iterator[Callable[[], None]]:
        console = output.console()
        if console.is_interactive and not self._as_json:
            with Live(console=console, auto_refresh=False) as live:
                yield lambda: live.update(self._picture(), refresh=True)
            return
        printed = None

        def print_if_changed() -> None:
            nonlocal printed
            facts = self._facts()
            if facts != printed:
                printed = facts
                if self._as_json:
                    output.print_json(facts | {"requests": self._requests.total()})
                else:
                    console.print(self._picture(), "")

        yield print_if_changed

    def _facts(self) -> dict[str, Any]:
        queues = [
            {"queue": name}
            | (asdict(gauge.depth) if gauge.depth else {})
            | {"triggers": gauge.triggers, "at_rest": gauge.at_rest and name not in self._counting}
            for name, gauge in sorted(self._gauges.items())
        ]
        problems = [problem for problem in self._problems.values() if problem]
        return {"link": self._link, "problems": problems, "queues": queues}

    def _picture(self) -> Group:
        facts = self._facts()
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
                row["queue"],
                row.get("messages", "?"),
                row.get("items", "?"),
                row.get("dead_letters", "?"),
                row.get("shards", "?"),
                row["triggers"],
                self._latest_trigger.get(row["queue"], "-"),
                Text("at rest", "dim") if row["at_rest"] else "running",
            ]
            for row in facts["queues"]
        ]
        body = (
            output.table(_HEADINGS, rows) if rows else Text("A queue appears at its next trigger")
        )
        return Group(heading, body, *(Text(printable(text), "red") for text in facts["problems"]))


@dataclass
class Gauge:
    depth: Depth | None = None
    triggers: int = 0
    count_at: float = -math.inf
    _began: float = -math.inf
    _covered_until: float = -math.inf
    _streaming_until: float = -math.inf
    _wait: float = _SHORTEST

    @property
    def at_rest(self) -> bool:
        return self.count_at == math.inf

    def trigger(self, cover: float, now: float) -> None:
        self.triggers += 1
        self._streaming_until = max(self._streaming_until, now + cover)
        self._recount(cover, now)

    def link_changed(self, now: float) -> None:
        """A publisher may be inside the cover of a trigger that was missed."""
        self._recount(MAX_COVER, now)

    def begin_count(self, now: float) -> None:
        self._began, self.count_at = now, math.inf

    def end_count(self, depth: Depth | None, *, link_is_up: bool, now: float) -> None:
        """`depth` is None if the count failed."""
        moving = depth not in (None, self.depth) or self._began < self._streaming_until
        self._wait = _SHORTEST if moving else min(_LONGEST, self._wait * 2)
        self.depth = depth or self.depth
        if not (depth and link_is_up) or depth.messages or self._began < self._streaming_until:
            self.count_at = min(self.count_at, now + self._wait)
        elif self._began < self._covered_until:
            self.count_at = min(self.count_at, max(self._covered_until, self._began + _SHORTEST))

    def _recount(self, cover: float, now: float) -> None:
        self._covered_until = max(self._covered_until, now + cover)
        self._wait = _SHORTEST
        self.count_at = min(self.count_at, max(now, self._began + _SHORTEST))
