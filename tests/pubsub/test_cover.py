"""On which shard a publisher stores, when it must send a trigger, and with what cover."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pubsub.cover import Cover, Instant, Spread
from triggers.events import MAX_COVER


def at(seconds, wall_ahead=0):
    return Instant(seconds, 1000 + seconds + wall_ahead)


def covered_until_10():
    cover = Cover()
    cover.stored(at(0), 0)
    cover.accepted(cover.plan_trigger(at(0), 1, throttled=True))
    return cover


def test_a_lone_store_is_covered_only_once_its_own_trigger_is_accepted():
    cover = Cover()
    assert not cover.needs_trigger
    stored = cover.stored(at(0), 0)
    plan = cover.plan_trigger(at(0), 1)
    assert (plan.cover, cover.covers(stored), cover.needs_trigger) == (0, False, True)
    cover.accepted(plan)
    assert (cover.covers(stored), cover.needs_trigger) == (True, False)


def test_a_trigger_with_no_cover_does_not_cover_a_store_that_completed_after_it_was_sent():
    cover = Cover()
    cover.stored(at(0), 0)
    plan = cover.plan_trigger(at(0), 1)
    later = cover.stored(at(0), 0)
    cover.accepted(plan)
    assert (cover.covers(later), cover.needs_trigger) == (False, True)


def test_a_stream_gets_growing_covers_and_a_pause_ends_them():
    cover, covers = Cover(), []
    for moment in [*(n / 10 for n in range(200)), 60]:
        if not cover.covers(cover.stored(at(moment), 0)):
            cover.accepted(plan := cover.plan_trigger(at(moment), 1))
            covers.append(plan.cover)
    assert covers == [0, 0.5, 1.5, 4.5, MAX_COVER, MAX_COVER, 0]


@pytest.mark.parametrize(
    ("gap", "costly", "is_stream"),
    [(0.1, False, True), (0.4, False, False), (2, True, True), (4, True, False)],
)
def test_a_slow_stream_gets_covers_only_where_triggers_are_costly(gap, costly, is_stream):
    cover = Cover()
    for n in range(10):
        cover.stored(now := at(n * gap), 0)
    assert bool(cover.plan_trigger(now, 1, costly=costly).cover) == is_stream


def test_a_store_outside_a_covers_shards_needs_a_trigger_and_so_do_later_ones():
    cover = covered_until_10()
    outside, later = cover.stored(at(1), 1), cover.stored(at(2), 0)
    assert (cover.covers(outside), cover.covers(later), cover.needs_trigger) == (False, False, True)


def shards_used(spread, rate, *, items=1, start=0):
    """By the last second of a stream of 10."""
    chosen = [spread.next_shard(items, start + n / rate) for n in range(10 * rate)]
    return sorted(set(chosen[-rate:]))


@pytest.mark.parametrize(
    ("rate", "items", "shards"), [(1, 1, 1), (30, 1, 1), (100, 1, 4), (2000, 1, 64), (64, 500, 64)]
)
def test_a_stream_takes_the_first_shards_and_as_many_as_its_rate_needs(rate, items, shards):
    spread = Spread(64)
    assert shards_used(spread, rate, items=items) == [*range(shards)]
    assert shards_used(spread, 5, start=10) == [0]


def test_a_throttled_stream_takes_every_shard_for_a_minute():
    spread = Spread(8)
    spread.throttled(0)
    assert shards_used(spread, 8, start=45) == [*range(8)]
    assert shards_used(spread, 8, start=60) == [0]


def test_a_cover_must_be_live_on_both_clocks():
    def covers(instant):
        cover = covered_until_10()
        return cover.covers(cover.stored(instant, 0))

    assert covers(at(9.99))
    assert not covers(at(10))
    assert not covers(at(1, wall_ahead=3600))
    assert not covers(at(11, wall_ahead=-3600))


def test_a_demand_is_owed_even_under_a_live_cover():
    cover = covered_until_10()
    forced = cover.force_trigger(3)
    assert (cover.covers(forced), cover.needs_trigger) == (False, True)
    cover.accepted(plan := cover.plan_trigger(at(1), 1))
    assert (plan.cover, cover.covers(forced), cover.needs_trigger) == (3, True, False)


def test_a_wall_clock_that_steps_back_does_not_cancel_a_debt():
    cover = covered_until_10()
    uncovered = cover.stored(at(1, wall_ahead=3600), 0)
    cover.stored(at(2), 0)
    assert (cover.covers(uncovered), cover.needs_trigger) == (False, True)


def test_it_is_spent_only_when_nothing_is_owed_or_covered():
    cover = covered_until_10()
    assert (cover.is_idle(9), cover.is_idle(11)) == (False, True)
    cover.stored(at(12), 0)
    assert not cover.is_idle(99)


steps = st.tuples(
    st.sampled_from(["store", "store", "force", "plan", "accept"]),
    st.sampled_from([0, 0.1, 0.4, 2, 11]),
    st.sampled_from([0, 0, 0, 60, -60]),
    st.sampled_from([1, 1, 2]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(steps, max_size=30))
def test_nothing_counts_as_covered_without_a_trigger_and_all_else_is_owed(script):
    cover, now, plan, accepted, waiting = Cover(), 0, None, [], []
    for step, (action, pause, skew, shards) in enumerate(script):
        now += pause
        instant = at(now, skew)
        if action == "store":
            waiting.append((step, instant, shards - 1, cover.stored(instant, shards - 1)))
        elif action == "force":
            waiting.append((step, at(float("inf")), 0, cover.force_trigger(1)))
        elif action == "plan":
            plan = step, cover.plan_trigger(instant, shards, throttled=step % 2)
        elif plan:
            cover.accepted(plan[1])
            accepted.append(plan)
            plan = None
        for stored_step, when, shard, stored in waiting:
            assert not cover.covers(stored) or any(
                sent_step > stored_step
                or (
                    when.monotonic < sent.at.monotonic + sent.cover
                    and when.wall < sent.at.wall + sent.cover
                    and shard < sent.shards
                )
                for sent_step, sent in accepted
            )
        waiting = [each for each in waiting if not cover.covers(each[-1])]
        assert cover.needs_trigger or not waiting
