"""The rules for reading, counting and sleeping, driven by hand."""

import math

import pytest

from listener.options import ReadOptions
from listener.rules.wake import Found, State, Step, Wake
from triggers.events import MAX_COVER, CloudQueueWorkDetectedTriggerEvent

NOW = 100
PACE = ReadOptions(max_idle=5)


def trigger(**fields):
    return CloudQueueWorkDetectedTriggerEvent(storage_account="a", queue_name="q", **fields)


def read(wake, now, found=Found.NOTHING):
    request = wake.begin_read(now)
    wake.end_read(request, found, now)
    return request.shard


def sweep(wake, now):
    """Find nothing on each shard that is to be read. Gives those shards."""
    shards = [read(wake, now)]
    while wake.to_read:
        shards.append(read(wake, now))
    return shards


def count(wake, now, counts, **options):
    wake.end_count(wake.begin_count(now), counts, now, **options)


def dismiss(wake, now):
    sweep(wake, now)
    wake.workers_left()


def asleep(shards=1, lease=30, poll=None):
    wake = Wake(PACE, shards, lease=lease, poll=poll, now=0)
    wake.link_up(0)
    wake.step(0)
    sweep(wake, 0)
    dismiss(wake, MAX_COVER)
    count(wake, MAX_COVER, [0] * shards)
    assert wake.state is State.ASLEEP
    return wake


def about_to_count(*triggers, **options):
    wake = asleep(**options)
    for event in triggers or [trigger()]:
        wake.trigger(event, NOW)
    dismiss(wake, NOW)
    assert (wake.state, wake.step(NOW)) == (State.WATCHING, Step.COUNT)
    return wake


def watch(wake, looks, counts):
    """The waits between looks that find nothing and count these."""
    now, waits = NOW, []
    for _ in range(looks):
        count(wake, now, counts)
        waits.append(wake.step(now))
        now += waits[-1] + 1e-6
        assert wake.step(now) is Step.READ
        sweep(wake, now)
        assert (wake.state, wake.step(now)) == (State.WATCHING, Step.COUNT)
    return waits


REASONS = {
    "a trigger": lambda wake: wake.trigger(trigger(), NOW),
    "the link coming up": lambda wake: wake.link_up(NOW),
    "the link going down": lambda wake: wake.link_down(NOW),
    "start": lambda wake: wake.start(NOW),
    "an item given back": lambda wake: wake.released(0),
}
every_reason = pytest.mark.parametrize("reason", REASONS.values(), ids=REASONS)


def test_it_starts_by_reading_every_shard_with_the_link_unproven():
    wake = Wake(PACE, 3, lease=30, poll=None, now=0)
    assert (wake.state, wake.link_is_up, sweep(wake, 0)) == (State.WORKING, False, [0, 1, 2])


def test_asleep_it_has_nothing_to_do_ever():
    assert asleep().step(10**6) == math.inf


@every_reason
def test_a_reason_wakes_it(reason):
    wake = asleep()
    reason(wake)
    assert (wake.state, list(wake.to_read)) == (State.WORKING, [0])


@every_reason
def test_a_reason_during_a_read_causes_another(reason):
    wake = asleep()
    wake.trigger(trigger(), NOW)
    request = wake.begin_read(NOW)
    reason(wake)
    wake.end_read(request, Found.NOTHING, NOW)
    wake.workers_left()
    assert (wake.state, list(wake.to_read)) == (State.WORKING, [0])


@every_reason
def test_a_count_that_a_reason_overtook_is_no_leave_to_sleep(reason):
    wake = about_to_count()
    request = wake.begin_count(NOW)
    reason(wake)
    dismiss(wake, NOW + 60)
    wake.end_count(request, [0], NOW + 60)
    assert wake.state is State.WATCHING


def test_a_delayed_trigger_during_a_count_prevents_sleep():
    wake = about_to_count()
    request = wake.begin_count(NOW)
    wake.trigger(trigger(due_in=60), NOW)
    wake.end_count(request, [0], NOW)
    assert wake.state is State.WATCHING


@pytest.mark.parametrize(
    ("fields", "shards_read", "shards_known"),
    [
        ({"shards": 2, "stored_on": (1,)}, [1], 2),
        ({"shards": 2}, [0, 1], 2),
        ({"shards": 1}, [0, 1], 2),
        ({"shards": 4}, [0, 1, 2, 3], 4),
        ({"shards": 4, "stored_on": (3,)}, [3], 4),
    ],
)
def test_a_trigger_says_which_shards_to_read(fields, shards_read, shards_known):
    wake = asleep(shards=2)
    wake.trigger(trigger(**fields), NOW)
    assert (sweep(wake, NOW), wake.shards) == (shards_read, shards_known)


@pytest.mark.parametrize(
    ("found", "again"),
    [(Found.NOTHING, False), (Found.WORK, True), (Found.NOT_FOR_US, True), (Found.FAILED, True)],
)
def test_a_shard_is_read_until_it_is_found_empty(found, again):
    wake = asleep()
    wake.trigger(trigger(), NOW)
    read(wake, NOW, found)
    assert bool(wake.to_read) == again


def test_busy_shards_take_turns():
    wake = asleep(shards=3)
    wake.start(NOW)
    assert [read(wake, NOW, Found.WORK) for _ in range(6)] == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(("cover", "shards"), [(0, [1]), (3, [0, 1, 2])])
def test_idle_reads_keep_to_shards_that_had_work_unless_a_cover_runs(cover, shards):
    wake = asleep(shards=3)
    wake.trigger(trigger(shards=3, stored_on=(1,), cover=cover), NOW)
    read(wake, NOW, Found.WORK)
    sweep(wake, NOW)
    assert sweep(wake, NOW + 1) == shards


@pytest.mark.parametrize(
    ("cover", "found", "after", "idle", "workers", "longest"),
    [
        pytest.param(0, Found.NOTHING, 0, 1, 1, None, id="woke to nothing"),
        pytest.param(0, Found.WORK, 0, 1, 1, 0.025, id="first empty read"),
        pytest.param(0, Found.WORK, 0, 4, 1, 0.2, id="backs off"),
        pytest.param(0, Found.WORK, 0, 30, 1, 2, id="up to the longest interval"),
        pytest.param(0, Found.WORK, 4.5, 30, 1, 0.5, id="not past max_idle"),
        pytest.param(0, Found.WORK, 5, 30, 1, None, id="max_idle is over"),
        pytest.param(0, Found.WORK, 0, 2, 2, 0.05, id="a spare worker tries a little"),
        pytest.param(0, Found.WORK, 0, 3, 2, None, id="and then leaves"),
        pytest.param(8, Found.NOTHING, 7, 30, 1, 0.1, id="short waits in a cover"),
        pytest.param(8, Found.NOTHING, 8, 30, 1, None, id="the cover is over"),
    ],
)
def test_how_long_a_worker_rests(cover, found, after, idle, workers, longest):
    wake = asleep()
    wake.trigger(trigger(cover=cover), NOW)
    read(wake, NOW, found)
    sweep(wake, NOW)
    sweep(wake, NOW + after)
    rest = wake.backoff(NOW + after, idle, workers, None)
    assert rest is None if longest is None else 0.75 * longest <= rest <= longest


def test_a_worker_reads_once_more_after_a_cover_has_ended():
    wake = asleep()
    wake.trigger(trigger(cover=2), NOW)
    sweep(wake, NOW + 1.9)
    assert wake.backoff(NOW + 2.1, 9, 1, None) == 0


def test_a_hook_may_choose_the_rest():
    wake = asleep()
    wake.start(NOW)
    sweep(wake, NOW)
    assert wake.backoff(NOW, 1, 1, 3) == 3


def test_while_the_link_is_down_a_worker_polls():
    wake = asleep()
    wake.link_down(NOW)
    sweep(wake, NOW)
    assert 1.5 <= wake.backoff(NOW + 3600, 30, 1, None) <= 2


def test_while_the_link_is_down_it_polls_even_with_no_worker():
    wake = asleep()
    wake.link_down(NOW)
    dismiss(wake, NOW)
    assert max(watch(wake, 8, [0])) <= 2


@pytest.mark.parametrize(
    ("covers", "began_after", "counts", "busy", "state"),
    [
        pytest.param([0], 0, [0, 0], False, State.ASLEEP, id="zero on every shard"),
        pytest.param([0], 0, [0, 1], False, State.WATCHING, id="one shard is not empty"),
        pytest.param([0], 0, None, False, State.WATCHING, id="a failed count"),
        pytest.param([0], 0, [0, 0], True, State.WATCHING, id="work in hand"),
        pytest.param([3], 2.9, [0, 0], False, State.WATCHING, id="began in a cover"),
        pytest.param([3], 3, [0, 0], False, State.ASLEEP, id="began after it"),
        pytest.param([9, 1], 8, [0, 0], False, State.WATCHING, id="an earlier, longer cover"),
        pytest.param([9, 0], 8, [0, 0], False, State.WATCHING, id="a later trigger with none"),
    ],
)
def test_when_a_count_lets_it_sleep(covers, began_after, counts, busy, state):
    wake = about_to_count(*(trigger(cover=cover) for cover in covers), shards=2)
    wake.end_count(wake.begin_count(NOW + began_after), counts, NOW + 20, busy=busy)
    assert wake.state is state
    assert (wake.step(NOW + 20) == math.inf) == (state is State.ASLEEP)


@pytest.mark.parametrize(
    ("after", "state"), [(MAX_COVER - 0.1, State.WATCHING), (MAX_COVER, State.ASLEEP)]
)
def test_the_link_coming_up_counts_as_the_longest_cover(after, state):
    wake = asleep()
    wake.link_up(NOW)
    dismiss(wake, NOW)
    count(wake, NOW + after, [0])
    assert wake.state is state


def test_after_a_gap_in_the_link_it_searches_for_shards_until_the_cover_is_over():
    wake = asleep()
    assert not wake.begin_count(NOW).search
    wake.link_up(NOW)
    searched = []
    for after in (1, MAX_COVER, MAX_COVER + 1):
        request = wake.begin_count(NOW + after)
        wake.end_count(request, [0, 0, 1], NOW + after)
        searched.append(request.search)
    assert (searched, wake.shards) == ([True, True, False], 3)


@pytest.mark.parametrize(("lease", "cap"), [(8, 8), (30, 30), (3600, 60)])
@pytest.mark.parametrize("counts", [[1], None])
def test_it_watches_at_growing_intervals_that_notice_a_dead_listeners_lease(lease, cap, counts):
    waits = watch(about_to_count(lease=lease), 10, counts)
    assert waits[0] == 1
    assert waits[:3] == sorted(waits[:3])
    assert 0.75 * cap <= waits[-1] and max(waits) <= cap + 1e-6


def test_a_look_reads_only_the_shards_that_were_not_empty():
    wake = about_to_count(shards=3)
    count(wake, NOW, [0, 0, 4])
    assert (wake.step(NOW + 1), sweep(wake, NOW + 1)) == (Step.READ, [2])


@pytest.mark.parametrize(
    ("found", "state", "next_is_count"),
    [
        (Found.WORK, State.WORKING, False),
        (Found.NOTHING, State.WATCHING, True),
        (Found.FAILED, State.WATCHING, True),
    ],
)
def test_what_follows_a_look(found, state, next_is_count):
    wake = about_to_count()
    count(wake, NOW, [1])
    wake.step(NOW + 1)
    read(wake, NOW + 1, found)
    assert (wake.state, wake.step(NOW + 1) is Step.COUNT) == (state, next_is_count)


def test_it_looks_at_once_when_it_has_settled_all_it_held():
    wake = about_to_count()
    count(wake, NOW, [1])
    wake.all_settled(NOW)
    assert wake.step(NOW) is Step.READ


def test_a_delayed_trigger_costs_no_worker_and_no_request_until_it_is_due():
    wake = asleep(shards=2)
    wake.trigger(trigger(shards=2, stored_on=(1,), due_in=3600), NOW)
    assert (wake.state, wake.step(NOW)) == (State.WATCHING, 3600)
    assert (wake.step(NOW + 3600), sweep(wake, NOW + 3600)) == (Step.READ, [1])


def test_a_delayed_triggers_cover_holds_off_sleep_and_spans_every_shard():
    wake = asleep(shards=2)
    wake.trigger(trigger(shards=2, stored_on=(1,), due_in=1, due_until=6, cover=5), NOW)
    assert (wake.step(NOW + 1), sweep(wake, NOW + 1)) == (Step.READ, [0, 1])
    count(wake, NOW + 1, [0, 0])
    assert wake.state is State.WATCHING


def test_steady_work_on_one_shard_does_not_starve_another():
    wake = asleep(shards=2)
    wake.trigger(trigger(shards=2, stored_on=(0,)), NOW)
    read(wake, NOW, Found.WORK)
    assert not wake.count_wanted
    read(wake, NOW, Found.WORK)
    assert wake.step(NOW) is Step.COUNT
    count(wake, NOW, [500, 1])
    assert list(wake.to_read) == [0, 1]


@pytest.mark.parametrize(
    ("found", "state"), [(Found.NOTHING, State.ASLEEP), (Found.WORK, State.WORKING)]
)
def test_a_poll_reads_once_an_interval_and_wakes_only_for_work(found, state):
    wake = asleep(poll=60)
    assert wake.step(MAX_COVER) == 60
    assert wake.step(MAX_COVER + 60) is Step.READ
    read(wake, MAX_COVER + 60, found)
    assert wake.state is state
    assert wake.step(MAX_COVER + 60) == (60 if state is State.ASLEEP else math.inf)


def counted(wake, now, counts):
    """Gives the shards that the count was for."""
    request = wake.begin_count(now)
    wake.end_count(request, counts, now)
    return list(request.shards)


def on_shard(shard, **fields):
    return trigger(shards=4, stored_on=(shard,), only_stored_on=True, **fields)


@pytest.mark.parametrize(
    ("event", "options", "after", "shards"),
    [
        pytest.param(on_shard(2), {}, 0, [2], id="the shard that was named"),
        pytest.param(trigger(shards=4, stored_on=(2,)), {}, 0, [0, 1, 2, 3], id="older publisher"),
        pytest.param(on_shard(2), {"poll": 60}, 0, [0, 1, 2, 3], id="work may have no trigger"),
        pytest.param(on_shard(2), {}, 600, [0, 1, 2, 3], id="every ten minutes"),
    ],
)
def test_which_shards_are_counted(event, options, after, shards):
    wake = about_to_count(event, shards=4, **options)
    assert counted(wake, NOW + after, [0] * 4) == shards


def test_a_shard_is_counted_until_it_is_empty_and_its_own_cover_is_over():
    wake = about_to_count(on_shard(1), on_shard(2, cover=5), on_shard(3), shards=4)
    assert counted(wake, NOW, [0, 0, 0, 1]) == [1, 2, 3]
    assert counted(wake, NOW + 5, [0, 0, 0, 1]) == [2, 3]
    assert counted(wake, NOW + 6, [0, 0, 0, 0]) == [3]
    assert wake.state is State.ASLEEP


def test_a_cover_is_polled_only_on_the_shards_that_it_is_for():
    wake = asleep(shards=4)
    wake.trigger(on_shard(1, cover=2), NOW)
    wake.trigger(on_shard(2, cover=5), NOW)
    assert [sweep(wake, NOW + after) for after in (0, 1, 3, 4)] == [[1, 2], [1, 2], [1, 2], [2]]


def test_a_read_that_empties_a_shard_needs_no_other_unless_a_reason_came_meanwhile():
    wake = asleep()
    wake.trigger(trigger(), NOW)
    request = wake.begin_read(NOW)
    wake.trigger(trigger(), NOW)
    wake.end_read(request, Found.LAST_WORK, NOW)
    assert wake.to_read
    read(wake, NOW, Found.LAST_WORK)
    assert not wake.to_read


def after_many_single_items(found):
    wake = asleep()
    for _ in range(100):
        wake.trigger(trigger(payload_size=1), NOW)
        read(wake, NOW, found)
    return wake


@pytest.mark.parametrize(
    ("found", "items", "waits"),
    [
        pytest.param(Found.NOTHING, 1, True, id="it keeps losing"),
        pytest.param(Found.LAST_WORK, 1, False, id="it keeps winning"),
        pytest.param(Found.NOTHING, 2, False, id="there may be enough to share"),
        pytest.param(Found.NOTHING, 0, False, id="an unknown amount"),
    ],
)
def test_when_a_triggers_read_is_put_off(found, items, waits):
    wake = after_many_single_items(found)
    wake.trigger(trigger(payload_size=items), NOW)
    assert (wake.wait_before_read(NOW) > 0, wake.wait_before_read(NOW + 1)) == (waits, 0)
    assert wake.to_read


def test_polling_slows_down_in_a_cover_with_no_work_but_leaves_enough_for_a_trigger():
    wake, now = asleep(), NOW
    wake.trigger(trigger(cover=10), now)
    for idle in range(1, 35):
        sweep(wake, now)
        now += (pause := wake.backoff(now, idle, 1, None))
    assert 0.5 < pause < 1
    sweep(wake, now)
    wake.trigger(trigger(payload_size=1), now)
    assert wake.wait_before_read(now) == 0


def test_between_the_triggers_of_a_slow_stream_it_polls_at_the_longest_interval():
    wake = after_many_single_items(Found.LAST_WORK)
    sweep(wake, NOW)
    assert wake.backoff(NOW, 1, 1, None) == 2


def test_workers_that_never_leave_still_count_once_a_lease_whatever_the_budget():
    wake = after_many_single_items(Found.NOTHING)
    for _ in range(100):
        wake.trigger(trigger(payload_size=1), NOW + 30)
        read(wake, NOW + 30)
    assert wake.step(NOW + 30) is Step.COUNT
