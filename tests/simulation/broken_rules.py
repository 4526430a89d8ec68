"""Patches of the real code, each of which breaks one rule of the wake protocol."""

import math
from collections import Counter

from listener.rules.wake import Wake
from listener.watcher import QueueWatcher
from pubsub.publisher import AsyncPublisher
from pubsub.queue_client import QueueClient


def no_wait_for_covers(patch):
    may_sleep = Wake._may_sleep
    patch(Wake, "_may_sleep", lambda wake, count: may_sleep(wake, count._replace(began=math.inf)))


def only_the_last_cover_counts(patch):
    extend = Wake._extend_cover

    def replace(wake, now, cover, *, reading):
        wake._covered_until = wake._read_until = -math.inf
        extend(wake, now, cover, reading=reading)

    patch(Wake, "_extend_cover", replace)


def an_empty_read_for_the_count(patch):
    async def visible(client, shard, timeout):
        return len(await client.peek(shard, 1))

    patch(QueueClient, "count", visible)


def no_wake_on_resubscribing(patch):
    link_up = Wake.link_up

    def without_waking(wake, now):
        wake._wake = lambda shards: None
        link_up(wake, now)
        del wake._wake

    patch(Wake, "link_up", without_waking)


def no_cover_on_resubscribing(patch):
    patch("listener.rules.wake.MAX_COVER", 0)


def a_reason_during_a_request_is_dropped(patch):
    requests, on_event = Counter(), QueueWatcher.on_event

    def counted(request):
        async def make(watcher):
            requests[watcher] += 1
            try:
                return await request(watcher)
            finally:
                requests[watcher] -= 1

        return make

    def on_event_if_free(watcher, event):
        if not (requests[watcher] and hasattr(event, "cover")):
            on_event(watcher, event)

    patch(QueueWatcher, "_read", counted(QueueWatcher._read))
    patch(QueueWatcher, "_count", counted(QueueWatcher._count))
    patch(QueueWatcher, "on_event", on_event_if_free)


def publish_returns_before_it_is_covered(patch):
    async def no_wait(publisher, sender, stored, items):
        """The trigger is still sent, if the publisher lives."""

    patch(AsyncPublisher, "_wait_until_covered", no_wait)


BROKEN_RULES = [
    no_wait_for_covers,
    only_the_last_cover_counts,
    an_empty_read_for_the_count,
    no_wake_on_resubscribing,
    no_cover_on_resubscribing,
    a_reason_during_a_request_is_dropped,
    publish_returns_before_it_is_covered,
]
