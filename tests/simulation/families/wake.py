"""The wake protocol: under any fault, no item is stranded or lost, and listeners go to sleep."""

import math
from collections import Counter
from typing import ClassVar

from listener.leased_message import LeasedMessage
from listener.rules.wake import Wake
from listener.watcher import QueueWatcher
from pubsub.publisher import AsyncPublisher
from pubsub.queue_client import QueueClient
from tests.simulation.faults import PAUSES
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Theme, generate

_ANYTHING = Theme()
_COVERS = Theme(
    listeners=(1, 1, 2),
    max_idles=(0, 0.1),
    latencies=(0.002, 0.02),
    hows=("stream", "stream", "alone"),
    delays=(0, 0, 1),
    natures=(),
    faults=("drop link", "drop link", "cut link", "cut link", "stop", "bus throttled", "late"),
)
_CLOSE_CALLS = Theme(
    max_idles=(0, 0.1),
    latencies=(0.2, 0.6),
    hows=("alone", "trickle", "trickle"),
    delays=(0, 0, 0, 1, 3),
    natures=("flaky",),
    faults=("slow", "slow", "late triggers", "double triggers", "cut link", "kill"),
)
_LOST_LEASES = Theme(
    listeners=(2, 3),
    leases=(5, 5, 8),
    hows=("alone", "together", "packed", "unpacked"),
    delays=(0,),
    natures=("slow", "slow", "slow", "flaky", "killer", "huge"),
    quick_share=1,
    faults=(*PAUSES, *PAUSES, "unanswered", "unanswered", "refused", "late", "kill", "stop"),
)
_LONG_PAUSES = Theme(
    max_idles=(0, 0.1),
    hows=("alone", "stream"),
    natures=(),
    pauses=(5, 100, 400, 400),
    faults=(*PAUSES, *PAUSES, "cut link"),
)
_THEMES = (_ANYTHING, _ANYTHING, _COVERS, _COVERS, _CLOSE_CALLS, _LOST_LEASES, _LONG_PAUSES)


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
    async def no_wait(*args, **options):
        """The trigger is still sent, if the publisher lives."""

    patch(AsyncPublisher, "_wait_until_covered", no_wait)


def a_standing_poll(patch):
    init = Wake.__init__
    patch(Wake, "__init__", lambda *args, poll, **more: init(*args, poll=200, **more))


def never_sleeping(patch):
    patch(Wake, "_may_sleep", lambda wake, count: False)


def settling_without_storing_the_pieces(patch):
    async def forget(message, piece):
        """The piece goes nowhere."""

    patch(LeasedMessage, "_store", forget)


class WakeFamily(ItemFamily):
    seeds = range(300)
    broken_rules: ClassVar = {
        no_wait_for_covers: "stranded",
        only_the_last_cover_counts: "stranded",
        an_empty_read_for_the_count: "stranded",
        no_wake_on_resubscribing: "stranded",
        no_cover_on_resubscribing: "stranded",
        a_reason_during_a_request_is_dropped: "stranded",
        publish_returns_before_it_is_covered: "stranded",
        a_standing_poll: "not idle",
        never_sleeping: "not idle",
        settling_without_storing_the_pieces: "lost",
    }

    def draw(self, rng):
        return generate(rng, rng.choice(_THEMES))


FAMILY = WakeFamily
