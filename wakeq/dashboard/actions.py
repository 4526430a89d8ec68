"""The requests that change things. Each starts an `Operation`, and goes to a page that shows it.

A GET to one that destroys or edits shows its form, and changes nothing.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from pubsub import DeadLetter
from triggers._runtime.text import counted, printable
from wakeq.dashboard.access import READ_ONLY
from wakeq.dashboard.letters import MOST_LISTED, list_by_leasing
from wakeq.dashboard.pages import named_job, named_queue, read_body, why_no_edit
from wakeq.dashboard.render import render, url
from wakeq.dashboard.state import Operation, QueueView, State, explain
from wakeq.dashboard.text import LONGEST_ITEM, item_text

_LONGEST_FORM = 16 * LONGEST_ITEM  # Indents and percent signs make an item longer.
_QUICK = 0.5
"""Seconds to wait for an operation, so that the next page can show its outcome at once."""


async def pause(request: Request, state: State) -> Response:
    view = named_queue(request, state)

    async def work() -> str:
        await state.admin.pause(view.queue)
        return "Paused. Listeners finish what they are running, and start no more."

    return await _start(request, state, Operation("Pause"), work)


async def resume(request: Request, state: State) -> Response:
    view = named_queue(request, state)

    async def work() -> str:
        await state.admin.resume(view.queue)
        return "Resumed."

    return await _start(request, state, Operation("Resume"), work)


async def purge(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    if not await _confirmed(request):
        return _ask(
            request,
            back=_page(request),
            question=f"Purge {view.label}?",
            detail="This deletes every item that waits or is scheduled, for good. "
            "The dead letters, the schedule and a pause all stay.",
            button="Purge the queue",
        )
    operation = Operation("Purge", total=view.depth.messages if view.depth else 0)

    def show_progress(left: int) -> None:
        operation.done = operation.total - left
        state.changed.notify()

    async def work() -> str:
        deleted = await state.admin.purge(view.queue, show_progress)
        return f"Deleted about {counted(deleted, 'message')}."

    return await _start(request, state, operation, work)


async def list_dead_letters(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    operation = Operation("List the dead letters", True, total=min(view.dead, MOST_LISTED))

    def show_progress(listed: int) -> None:
        operation.done = listed
        state.changed.notify()

    async def work() -> str:
        async with list_by_leasing(state.connection, view.queue, show_progress) as listing:
            view.full_listing = listing
            operation.title, operation.total = "Put the listed dead letters back", 0
            state.changed.notify()
        return f"Listed {counted(listing.count, 'dead letter')}."

    return await _start(request, state, operation, work, _page(request, "/dead"))


async def redrive(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    chosen = await _chosen(request, state, view)
    return await _remove(request, state, chosen, "Redrive", "Redrove", state.admin.redrive)


async def delete(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    chosen = await _chosen(request, state, view)
    # If the group has changed since the question was asked, it is asked again.
    answer = str(len(chosen.letters)) if chosen.letters else "yes"
    if not await _confirmed(request, answer):
        return _ask(
            request,
            question=f"Delete {chosen.words}?",
            detail=f"This cannot be undone: what is deleted from {view.label} will never run.",
            button="Delete for good",
            back=_page(request, "/dead"),
            reason=chosen.reason,
            answer=answer,
        )
    return await _remove(request, state, chosen, "Delete", "Deleted", state.admin.purge_dead)


async def edit(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    _require_write(request)
    chosen = await _chosen(request, state, view)
    letter, *twins = chosen.letters
    if twins:
        raise HTTPException(409, "Several dead letters have this id, and an edit would change all.")
    body = await state.answer(read_body(view, letter))
    if refusal := why_no_edit(view, body):
        raise HTTPException(409, f"This item cannot be edited here. {refusal}")
    if request.method != "POST":
        text = item_text(body, view.queue)
        return render(request, "edit", view=view, letter=letter, text=text, problem="")
    # Browsers send each line break in a form as CR LF.
    text = (await _form(request)).get("item", "").replace("\r\n", "\n")
    try:
        item = view.queue.codec.decode(text.encode())
        view.queue.codec.encode(item)
    except Exception as error:  # The item type's own validators may raise anything.
        problem = explain(error)
        return render(request, "edit", 422, view=view, letter=letter, text=text, problem=problem)
    redrive = functools.partial(state.admin.redrive, item=item)
    return await _remove(request, state, chosen, "Edit and redrive", "Edited and redrove", redrive)


async def cancel_job(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    job = named_job(request, state, view)
    page = url(request, f"queues/{view.name}/jobs", id=job.id)
    if not await _confirmed(request):
        return _ask(
            request,
            question=f"Cancel job {job.id}?",
            detail="Its items that have not started are dropped, and those that are running are "
            "told to stop. What is done stays done.",
            button="Cancel the job",
            back=page,
        )

    async def work() -> str:
        status = await job.cancel()
        if status.state == "cancelled":
            return f"Cancelled job {job.id}."
        return f"Job {job.id} had already ended."

    return await _start(request, state, Operation(f"Cancel job {job.id}"), work, page)


@dataclass(frozen=True, slots=True)
class _Chosen:
    letters: list[DeadLetter]
    """Empty stands for all of the queue's dead letters."""
    reason: str = ""

    @property
    def words(self) -> str:
        if len(self.letters) == 1:
            return f"dead letter {self.letters[0].id[:200]}"
        return counted(len(self.letters), "dead letter") if self.letters else "every dead letter"


async def _chosen(request: Request, state: State, view: QueueView) -> _Chosen:
    """The dead letters that the path names: one, a group, or all."""
    path = request.path_params
    if not path.keys() & {"letter", "group"}:
        return _Chosen([])
    listing = await state.answer(view.dead_letters())
    if group := listing.groups.get(path.get("group", "")):
        named = group.letters
    elif letter := listing.letters.get(path.get("letter", "")):
        named = [letter]
    else:
        raise HTTPException(404, "That is no longer among the listed dead letters.")
    reason = named[0].reason
    return _Chosen(listing.select({letter.id for letter in named}, reason), reason)


async def _remove(
    request: Request,
    state: State,
    chosen: _Chosen,
    verb: str,
    past: str,
    remove: Callable[..., Awaitable[int]],
) -> Response:
    view = named_queue(request, state)
    letters, operation = chosen.letters, Operation(f"{verb} {chosen.words}", True)

    async def show_progress(before: int) -> None:
        while operation.running:
            operation.done = before - view.dead
            view.monitor.count_again()
            await asyncio.sleep(1)

    async def work() -> str:
        await view.monitor.count_now()
        total = len(letters) or view.dead
        operation.total = total if total > 1 else 0
        state.tasks.spawn(show_progress(view.dead))
        try:
            if letters:
                ids = {letter.id for letter in letters}
                removed = await remove(view.queue, ids, reason=chosen.reason or None)
                view.full_listing = view.full_listing and view.full_listing.without(letters)
            else:
                removed, view.full_listing = await remove(view.queue), None
        except Exception:
            view.full_listing = None  # Which of them are gone is not known.
            raise
        outcome = f"{past} {counted(removed, 'dead letter')}."
        if removed < total:
            outcome += f" {total - removed:,} had gone, or another reader was holding them."
        return outcome

    return await _start(request, state, operation, work, _page(request, "/dead"))


async def _start(
    request: Request,
    state: State,
    operation: Operation,
    work: Callable[[], Awaitable[str]],
    then: str = "",
) -> Response:
    view = named_queue(request, state)
    if operation.leases_dead_letters and view.leasing_dead_letters:
        raise HTTPException(
            409, "Another action is going through this queue's dead letters. Wait for it to end."
        )
    view.start(operation, work, _who(request))
    await state.until(lambda: not operation.running, _QUICK)
    return RedirectResponse(then or _page(request), 303)


def _who(request: Request) -> str:
    """The client's address, and the user that Starlette's authentication middleware names."""
    address = request.client.host if request.client else "an unknown address"
    name = getattr(request.scope.get("user"), "display_name", "")
    return printable(f"{name} at {address}" if name else address)


async def _confirmed(request: Request, answer: str = "yes") -> bool:
    return request.method == "POST" and (await _form(request)).get("confirmed") == answer


def _ask(
    request: Request, *, back: str, reason: str = "", answer: str = "yes", **words: Any
) -> Response:
    _require_write(request)
    return render(request, "confirm", back=back, reason=reason, answer=answer, **words)


def _page(request: Request, path: str = "") -> str:
    return url(request, f"queues/{request.path_params['queue']}{path}")


def _require_write(request: Request) -> None:
    if not request.scope["wakeq.may_write"]:
        raise HTTPException(403, READ_ONLY)


async def _form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LONGEST_FORM:
            raise HTTPException(413, f"A form may hold at most {_LONGEST_FORM:,} bytes.")
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
