"""The pages that show things. Each is drawn again at every change, so none may wait for I/O."""

import itertools
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from pubsub import AsyncJob, DeadLetter, JobNotFound, JobStatus
from pubsub.stores.base import MAX_MESSAGES_PER_READ
from wakeq.dashboard.letters import MOST_LISTED
from wakeq.dashboard.render import Paged, render, url
from wakeq.dashboard.state import QueueView, Reading, State
from wakeq.dashboard.text import why_not_editable


def overview(request: Request, state: State) -> Response:
    queues = sorted(state.queues.values(), key=lambda each: (each.topic, each.short_name))
    by_topic = {
        topic: list(members) for topic, members in itertools.groupby(queues, lambda q: q.topic)
    }
    return render(request, "overview", queues=queues, plain=by_topic.pop("", []), topics=by_topic)


def all_dead_letters(request: Request, state: State) -> Response:
    for view in state.queues.values():
        view.count_dead_early()
    queues = sorted(state.queues.values(), key=lambda each: (-each.dead, each.label))
    return render(request, "all_dead", queues=queues)


def queue(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    admin, has_records = state.admin, bool(state.connection.records)
    waiting = view.read("waiting", lambda: admin.peek(view.queue, MAX_MESSAGES_PER_READ))
    scheduled = keys = None
    if has_records:
        scheduled = view.read(
            "scheduled", lambda: admin.scheduled(view.queue, MAX_MESSAGES_PER_READ)
        )
        if view.queue.key or (view.depth and view.depth.keys):
            keys = view.read("keys", lambda: admin.busiest_keys(view.queue))
    return render(request, "queue", view=view, waiting=waiting, scheduled=scheduled, keys=keys)


def dead_letters(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    listing = view.dead_letters()
    groups = Paged.of(request, list(listing.value.groups.values()) if listing.value else [], 20)
    return render(request, "dead", view=view, listing=listing, groups=groups, most=MOST_LISTED)


def group(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    listing = view.dead_letters()
    found = listing.value.groups.get(request.path_params["group"]) if listing.value else None
    letters = Paged.of(request, found.letters if found else [], 50)
    return render(request, "group", view=view, listing=listing, group=found, letters=letters)


def letter(request: Request, state: State) -> Response:
    view = named_queue(request, state)
    listing = view.dead_letters()
    found = listing.value.letters.get(request.path_params["letter"]) if listing.value else None
    body = read_body(view, found) if found else Reading[bytes]()
    refusal = why_no_edit(view, body.value) if body.value is not None else ""
    return render(
        request, "letter", view=view, listing=listing, letter=found, body=body, refusal=refusal
    )


def find_job(request: Request, state: State) -> Response:
    asked = request.query_params
    if asked.get("queue") in state.queues:
        return RedirectResponse(
            url(request, f"queues/{asked['queue']}/jobs", id=asked.get("id", ""))
        )
    return render(request, "find_job", queues=sorted(state.queues.values(), key=lambda q: q.label))


def job(request: Request, state: State) -> Response:
    view, id = named_queue(request, state), request.query_params.get("id", "")

    async def read_status() -> JobStatus | None:
        try:
            status = await state.publisher.job(view.queue, id).status()
        except JobNotFound:
            return None
        if status.state == "running" and view.ready and not (view.depth and view.depth.paused):
            view.monitor.count_again()  # A job makes progress while the depth stays the same.
        return status

    status = view.read(("job", id), read_status) if id else None
    return render(request, "job", view=view, id=id, reading=status)


def named_job(request: Request, state: State, view: QueueView) -> AsyncJob[Any]:
    try:
        return state.publisher.job(view.queue, request.query_params.get("id", ""))
    except ValueError as error:
        raise HTTPException(404, f"There is no such job: {error}.") from None


def named_queue(request: Request, state: State) -> QueueView:
    if view := state.queues.get(request.path_params["queue"]):
        return view
    raise HTTPException(404, "This app has no such queue.")


def read_body(view: QueueView, letter: DeadLetter) -> Reading[bytes]:
    return view.read_blob(letter.blob) if letter.blob else Reading(letter.body, answered=True)


def why_no_edit(view: QueueView, body: bytes) -> str:
    if not view.declared:
        return "This app does not declare its type, so an edit could not be validated."
    return why_not_editable(body, view.queue)
