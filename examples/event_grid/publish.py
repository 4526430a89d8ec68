"""Stands in for Event Grid, to try worker.py with no Azure account."""

from examples.event_grid.worker import STORAGE
from wakeq import Publisher, Queue

event = {
    "id": "sample-1",
    "eventType": "Microsoft.Storage.BlobCreated",
    "data": {"url": "https://shop.example/photos/tea.jpg", "contentLength": 524288},
}

with Publisher(storage=STORAGE, bus="none") as publisher:  # Like Event Grid, it sends no trigger.
    publisher.publish(Queue("blob-events", format="base64"), event)
