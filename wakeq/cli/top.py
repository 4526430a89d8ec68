"""`wakeq top`: shows each queue's depth, dead letters and triggers."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from pubsub import Admin, AsyncAdmin, Depth, Queue
from pubsub.settings import Settings, read_settings
from pubsub.topics import Subscriber
from triggers import ConfigurationError, Unavailable
from triggers._runtime.lifecycle import Lifecycle, run_until_signalled
from triggers._runtime.tasks import Tasks, all_of
from triggers._runtime.text import counted, printable
from wakeq.cli import output
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    label,
    load_app,
    named_queue,
    require_scheduled,
    require_store,
)
from wakeq.cli.topics import subscribers_of
from wakeq.monitor import AccountMonitor

_FRAME = 0.1
_FIGURES = {
    "messages": ">Messages",
    "items": ">~Items",
    "scheduled": ">Scheduled",
    "dead_letters": ">Dead",
    "shards": ">Shards",
}
_DEPTH_HEADINGS = ["Queue", *_FIGURES.values()]


def top(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="QUEUE|TOPIC|MODULE:APP",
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
    named = [named_queue(name) for name in names or () if name not in specs]
    declared = [each.queue for app in apps for each in app.describe().queues]
    options = apps[0].describe().arguments if apps else {}
    options["create"] = True  # Use a temporary subscription, so as not to take the app's triggers.
    if once:
        options["bus"] = "none"
    settings = read_settings(**options)
    if not (named or declared or settings.bus):
        raise CommandError("Name the queues: with --once, or with no bus, no trigger can name them")
    if once:
        require_store(settings.storage)
    found = [each for queue in named for each in _with_subscribers(queue, settings)]
    queues = {queue.name: queue for queue in found + declared}
    if once:
        asyncio.run(_print_once(settings, queues, declared, as_json))
    else:
        view = TopView(settings, queues, as_json=as_json)
        run_until_signalled(view.serve, view.stop)


def _with_subscribers(queue: Queue[Any], settings: Settings) -> list[Queue[Any]]:
    """A topic's name stands for its subscribers, and for a queue of that name if there is one."""
    # If storage is out of reach, the count that follows says so.
    with (
        contextlib.suppress(Unavailable, ConfigurationError),
        Admin(storage=settings.storage, bus="none") as admin,
    ):
        exists = admin.shards(queue, patience=FIRST_ANSWER)
        if subscribers := subscribers_of(queue.name, settings):
            return [*([queue] if exists else []), *subscribers]
    return [queue]


def _names(name: str, queues: dict[str, Queue[Any]]) -> dict[str, Any]:
    if isinstance(queue := queues.get(name), Subscriber):
        return {"queue": name, "subscriber": label(queue)}
    return {"queue": name}


async def _print_once(
    settings: Settings, queues: dict[str, Queue[Any]], declared: list[Queue[Any]], as_json: bool
) -> None:
    async def depth_of(queue: Queue[Any]) -> Depth:
        # An app's own queue is not misspelt, though it may have yet to be created.
        if not await admin.shards(queue, patience=FIRST_ANSWER) and queue not in declared:
            scheduled = await admin.scheduled(queue, 1) if settings.records else None
            require_scheduled(label(queue), scheduled)
        return await admin.depth(queue)

    async with AsyncAdmin(storage=settings.storage, bus="none", records=settings.records) as admin:
        depths = await all_of([depth_of(queue) for queue in queues.values()])
    rows = [
        _names(name, queues) | asdict(depth) for name, depth in zip(queues, depths, strict=True)
    ]
    if as_json:
        output.print_json({"queues": rows})
    else:
        output.console().print(output.table(_DEPTH_HEADINGS, map(_depth_cells, rows)))


def _depth_cells(row: dict[str, Any]) -> list[Any]:
    name = row.get("subscriber", row["queue"]) + (" (paused)" if row.get("paused") else "")
    return [name, *(row.get(figure, "?") for figure in _FIGURES)]


class TopView:
    """Draws what an `AccountMonitor` knows, at each change."""

    def __init__(self, settings: Settings, queues: dict[str, Queue[Any]], *, as_json: bool) -> None:
        self._settings, self._named_queues, self._as_json = settings, queues, as_json
        self._stale = asyncio.Event()
        self._lifecycle = Lifecycle()
        self._tasks = Tasks(self._lifecycle.fail)

    def stop(self) -> None:
        self._lifecycle.stop()

    async def serve(self) -> None:
        self._monitor = AccountMonitor(
            self._settings,
            lambda queue: self._stale.set(),
            self._lifecycle.fail,
            discover=not self._named_queues,
        )
        try:
            self._tasks.spawn(self._keep_drawing())
            for name in self._named_queues:
                self._monitor.add(Queue(name))
            await self._lifecycle.wait()
        finally:
            await self._tasks.cancel()
            await self._monitor.close()
        self._lifecycle.raise_failure()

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
                    output.print_json(snapshot | {"requests": self._monitor.admin.requests})
                else:
                    console.print(self._render(), "")

        yield print_if_changed

    def _snapshot(self) -> dict[str, Any]:
        queues = [
            _names(name, self._named_queues)
            | (asdict(monitor.depth) if monitor.depth else {})
            | {"triggers": monitor.triggers, "at_rest": monitor.at_rest}
            for name, monitor in sorted(self._monitor.queues.items())
        ]
        reported = [self._monitor.link_problem]
        reported += [each.problem for each in self._monitor.queues.values()]
        problems = [problem for problem in reported if problem]
        return {"link": self._monitor.link, "problems": problems, "queues": queues}

    def _render(self) -> Group:
        snapshot = self._snapshot()
        link = {
            "up": Text("following the bus", "green"),
            "connecting": Text("connecting to the bus", "yellow"),
            "down": Text("the bus link is down: polling", "red"),
            "none": Text("no bus: polling", "yellow"),
        }[self._monitor.link]
        requests = counted(self._monitor.admin.requests, "storage request")
        heading = Text.assemble(
            (self._settings.storage.account, "bold"), "  ", link, f"  {requests}"
        )
        rows = [
            [
                *_depth_cells(row),
                row["triggers"],
                self._monitor.queues[row["queue"]].latest_trigger,
                Text("at rest", "dim") if row["at_rest"] else "running",
            ]
            for row in snapshot["queues"]
        ]
        headings = [*_DEPTH_HEADINGS, ">Triggers", "Latest", "Counts"]
        body = output.table(headings, rows) if rows else Text("A queue appears at its next trigger")
        return Group(
            heading, body, *(Text(printable(text), "red") for text in snapshot["problems"])
        )
