"""The wake protocol: under any fault, no item is stranded or lost, and listeners go to sleep."""

import math
from collections import Counter
from typing import ClassVar

from listener.leased_message import LeasedMessage
from listener.rules.wake import _FOR_POLL, Wake
from listener.watcher import QueueWatcher
from pubsub.cover import Cover
from pubsub.publisher import AsyncPublisher
from pubsub.queue_client import QueueClient
from tests.simulation.faults import PAUSES, Fault
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Item, Publish, Theme, generate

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
    faults=("slow", "slow", "late triggers", "double triggers", "cut link", "kill", "short read"),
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
_SHARDS = Theme(
    listeners=(1, 1, 2),
    shards=(3, 4),
    max_idles=(0, 0.1),
    latencies=(0.02, 0.6),
    hows=("stream", "trickle", "packed", "packed"),
    delays=(0, 0, 3, 20),
    natures=(),
    faults=("slow", "late triggers", "kill", "short read", "short read"),
)
_THEMES = (
    *(_ANYTHING, _COVERS) * 2,
    *(_SHARDS, _CLOSE_CALLS, _LOST_LEASES, _LONG_PAUSES),
)

_PLAIN = Theme(
    listeners=(2,), shards=(4,), max_idles=(0,), leases=(5,), latencies=(0.02,), styles=("plain",)
)
_ASLEEP_AT = 30


# Each of these gives the publishes and faults of a race that the themes seldom draw.


def _a_trigger_in_an_unnoticed_gap(rng):
    cut = Fault(_ASLEEP_AT, "cut link", "L1", lasts=rng.uniform(1, 4))
    return [_publish(rng.uniform(0, 1), [Item("long", "long", seconds=25)])], [cut]


def _a_trigger_during_a_count(rng):
    slow = Fault(_ASLEEP_AT, "slow", "L1", lasts=10, only="count")
    later = _publish(rng.uniform(1, 5), [Item("delayed")], delay=20)
    return [_publish(0, [Item("first")]), later], [slow]


def _work_late_in_a_cover(rng):
    stream = _publish(0, [Item(f"early{n}") for n in range(3)], gaps=(0, 0.5, 1))
    other = _publish(rng.uniform(2, 4), [Item("other")])._replace(publisher="P2")
    pack = [Item(f"late{n}") for n in range(rng.choice((0, 0, 80)))]
    late = _publish(rng.uniform(9, 11), [Item("slow", "slow", seconds=12), *pack])
    return [stream, other, late._replace(how="packed")], []


def _publish(after, items, gaps=(0,), delay=0):
    return Publish(_ASLEEP_AT + after, "P1", "one by one", tuple(items), gaps, delay, "lives")


_RACES = (_a_trigger_in_an_unnoticed_gap, _a_trigger_during_a_count, *[_work_late_in_a_cover] * 4)
_RACE_SHARE = 0.25


def no_wait_for_covers(patch):
    may_sleep = Wake._may_sleep
    patch(Wake, "_may_sleep", lambda wake, count: may_sleep(wake, count._replace(began=math.inf)))


def only_the_last_cover_counts(patch):
    extend = Wake._extend_cover

    def replace(wake, *cover, polling):
        wake._covered_until, wake._poll_until = {}, {}
        extend(wake, *cover, polling=polling)

    patch(Wake, "_extend_cover", replace)


def a_cover_is_used_on_any_shard(patch):
    stored = Cover.stored
    patch(Cover, "stored", lambda cover, now, shard: stored(cover, now, 0))


def every_cover_is_only_for_the_shards_named(patch):
    trigger = Wake.trigger

    def narrowed(wake, event, now):
        trigger(wake, event.model_copy(update={"only_stored_on": True}), now)

    patch(Wake, "trigger", narrowed)


def a_shard_is_left_out_of_counts_during_its_cover(patch):
    patch(Wake, "_settles", lambda wake, count, shard, reason: wake._came_after(count, reason))


def a_count_settles_a_later_reason(patch):
    settles = Wake._settles
    patch(Wake, "_settles", lambda wake, count, shard, reason: settles(wake, count, shard, 0))


def the_budget_drops_a_trigger(patch):
    trigger = Wake.trigger

    def if_affordable(wake, event, now):
        if not wake._budget.wait_for(_FOR_POLL, now):
            trigger(wake, event, now)

    patch(Wake, "trigger", if_affordable)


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
        a_cover_is_used_on_any_shard: "stranded",
        every_cover_is_only_for_the_shards_named: "stranded",
        a_shard_is_left_out_of_counts_during_its_cover: "stranded",
        a_count_settles_a_later_reason: "stranded",
        the_budget_drops_a_trigger: "stranded",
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
        if rng.random() < _RACE_SHARE:
            publishes, faults = rng.choice(_RACES)(rng)
            publishers = {"P1": 4, "P2": 4}
            plain = generate(rng, _PLAIN)
            return plain._replace(publishers=publishers, publishes=publishes, faults=faults)
        return generate(rng, rng.choice(_THEMES))


FAMILY = WakeFamily
