"""Handles the blob events that Event Grid puts in a queue.

Event Grid sends no trigger, so this queue is polled. Uses ./.wakeq unless WAKEQ_STORAGE is set.
"""

import os

from pydantic import AliasChoices, BaseModel, Field

from wakeq import Listener, Queue

STORAGE = os.environ.get("WAKEQ_STORAGE", "./.wakeq")


class Blob(BaseModel):
    url: str
    size: int = Field(default=0, alias="contentLength")


class BlobEvent(BaseModel):
    """Reads both of Event Grid's schemas: its own, and CloudEvents."""

    id: str
    type: str = Field(validation_alias=AliasChoices("eventType", "type"))
    data: Blob


# Event Grid writes one event a message, as JSON in base64. With `format`, retries keep that form.
blob_events = Queue("blob-events", BlobEvent, format="base64", id=lambda event: event.id)
app = Listener(storage=STORAGE)


@app.on(blob_events, poll=float(os.environ.get("POLL_SECONDS", "10")))
async def on_blob_event(event: BlobEvent) -> None:
    if event.type == "Microsoft.Storage.BlobCreated":
        print(f"new blob {event.data.url!r}, {event.data.size} bytes", flush=True)


if __name__ == "__main__":
    app.run()
