"""A publisher written from docs/wire-format.md, with the Azure SDKs and no wakeq."""

import base64
import contextlib
import json
import time
import uuid
import zlib
from datetime import timedelta

from azure.core.exceptions import ResourceExistsError
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.storage.blob import ContainerClient
from azure.storage.queue import QueueClient


class ForeignPublisher:
    def __init__(self, storage, bus, topic, queue, shards=1):
        self._storage, self._bus, self._topic = storage, bus, topic
        self._queue, self._shards = queue, shards

    def publish(self, items, *, shard=0, delay=0):
        """`items` maps ids to values. Store first, then send a trigger."""
        with self._shard(shard) as queue:
            queue.send_message(self._text(items), time_to_live=-1, visibility_timeout=delay)
            account = queue.account_name.lower()
        trigger = {
            "storage_account": account,
            "queue_name": self._queue,
            "payload_size": len(items),
            "shards": self._shards,
            "due_in": delay,
        }
        envelope = {
            "version": 1,
            "sender": "foreign",
            "type": "CloudQueueWorkDetectedTriggerEvent",
            "event": trigger,
        }
        message = ServiceBusMessage(
            json.dumps(envelope),
            subject=f"{account}/{self._queue}",
            message_id=uuid.uuid4().hex,
            time_to_live=timedelta(seconds=120),
        )
        with (
            ServiceBusClient.from_connection_string(self._bus, api_version="2024-08-04") as client,
            client.get_topic_sender(self._topic) as sender,
        ):
            sender.send_messages(message, timeout=30)

    def _shard(self, shard):
        for number in range(shard + 1):
            name = f"{self._queue}-shard-{number}" if number else self._queue
            with (
                QueueClient.from_connection_string(
                    self._storage, name, api_version="2024-08-04"
                ) as queue,
                contextlib.suppress(ResourceExistsError),
            ):
                queue.create_queue()
        return QueueClient.from_connection_string(self._storage, name, api_version="2024-08-04")

    def _text(self, items):
        header = {"ids": list(items), "enqueued": time.time()}
        bodies = [json.dumps(item) for item in items.values()]
        if len(bodies) == 1 and len(bodies[0]) > 60_000:
            header |= {"blob": self._upload(bodies[0]), "blob_bytes": len(bodies[0])}
            bodies = []
        content = "\n".join([json.dumps(header), *bodies])
        if len(content) <= 4096:
            return f"wakeq:1:text:{content}"
        return "wakeq:1:zlib:" + base64.b64encode(zlib.compress(content.encode())).decode()

    def _upload(self, body):
        name = f"{self._queue}/{uuid.uuid4().hex}"
        with ContainerClient.from_connection_string(
            self._storage, "wakeq-blobs", api_version="2024-08-04"
        ) as container:
            with contextlib.suppress(ResourceExistsError):
                container.create_container()
            container.upload_blob(name, body)
        return name
