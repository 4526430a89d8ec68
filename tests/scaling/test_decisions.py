"""The policy, the limiter and the estimate, driven directly."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from listener.scaling import Backlog, DrainPolicy
from listener.scaling.estimate import BacklogEstimate, Sample
from listener.scaling.limiter import Limits, ScaleLimiter
from triggers import CloudQueueWorkDetectedTriggerEvent


@pytest.mark.parametrize(
    ("changes", "needed"),
    [
        ({}, 8),
        ({"instances": 0}, 1),
        ({"items": 0, "ready": 0}, 0),
        ({"age": 1}, 1),
        ({"since_growth": 1}, 4),
        ({"cpu": 0.95}, 4),
        ({"cpu": 0.5}, 8),
        ({"rate": 80}, 5),
        ({"rate": 400}, 1),
        ({"rate": -50}, 8),
        ({"slots": 200}, 5),
        ({"ready": 1}, 8),
    ],
)
def test_the_policy_weighs_backlog_age_rate_and_cpu(changes, needed):
    stalled = {"items": 1000, "ready": 900, "age": 30, "instances": 4}
    assert DrainPolicy()(Backlog("jobs", **stalled | changes)) == needed


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(-1, 9), st.booleans(), st.integers(0, 12)), max_size=30),
)
def test_the_limiter_keeps_its_invariants(minimum, steps):
    limiter = ScaleLimiter(Limits(minimum, 6, cooldown=10), 0, 0)
    now, past = 0, []
    for needed, busy, pause in steps:
        before, needed_in_limits = limiter.instances, max(minimum, min(6, needed))
        after = limiter.decide(needed, busy, now)
        limiter.scaled(after, now)
        assert needed_in_limits <= after <= max(before, needed_in_limits)
        if after < before:
            recent = [(needed, was_busy) for until, needed, was_busy in past if now - until < 10]
            assert not busy
            assert all(after >= max(needed, was_busy) for needed, was_busy in recent)
        now += pause
        past.append((now, needed_in_limits, busy))
    limiter.decide(0, False, now)
    assert limiter.decide(0, False, now + 10) == minimum


def _sample(estimate, now, *counts, has_instances=True, **details):
    estimate.end_sample(
        estimate.begin_sample(now), Sample(*counts, **details), now, has_instances=has_instances
    )


def _trigger(estimate, now, **fields):
    event = CloudQueueWorkDetectedTriggerEvent(storage_account="a", queue_name="jobs", **fields)
    estimate.trigger(event, now)


def test_leased_packs_stay_in_the_backlog_though_no_peek_shows_them():
    estimate = BacklogEstimate()
    _trigger(estimate, 0, payload_size=3000, messages=3)
    _sample(estimate, 1, 3)
    assert (estimate.items, estimate.ready, estimate.busy(1)) == (3000, 0, True)
    _sample(estimate, 3, 1)
    assert (estimate.items, estimate.rate) == (1000, 1000)


def test_a_sample_that_began_before_a_trigger_does_not_cancel_it():
    estimate = BacklogEstimate()
    start = estimate.begin_sample(0)
    _trigger(estimate, 0, payload_size=1, messages=1)
    estimate.end_sample(start, Sample(0), 0, has_instances=True)
    assert (estimate.ready, estimate.wants_sample) == (1, True)


def test_a_running_cover_counts_as_work():
    estimate = BacklogEstimate()
    _trigger(estimate, 0, cover=10)
    _sample(estimate, 1, 0)
    assert (estimate.busy(9), estimate.busy(10)) == (True, False)


@pytest.mark.parametrize("has_instances", [True, False])
def test_a_hidden_message_is_work_only_while_there_is_an_instance(has_instances):
    estimate = BacklogEstimate()
    _sample(estimate, 0, 10, has_instances=has_instances)
    assert (estimate.ready, estimate.busy(0)) == (0, has_instances)
