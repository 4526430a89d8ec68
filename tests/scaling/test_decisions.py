"""The policy, the governor and the ledger, driven directly."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from listener.scaling import Backlog, DrainPolicy
from listener.scaling.governor import Governor, Limits
from listener.scaling.ledger import Ledger, Survey
from triggers import CloudQueueWorkDetectedTriggerEvent


@pytest.mark.parametrize(
    ("changes", "wish"),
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
def test_the_policy_weighs_backlog_age_rate_and_cpu(changes, wish):
    stalled = {"items": 1000, "ready": 900, "age": 30, "instances": 4}
    assert DrainPolicy()(Backlog("jobs", **stalled | changes)) == wish


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(-1, 9), st.booleans(), st.integers(0, 12)), max_size=30),
)
def test_the_governor_keeps_its_invariants(minimum, steps):
    governor = Governor(Limits(minimum, 6, cooldown=10), 0, 0)
    now, past = 0, []
    for wish, busy, pause in steps:
        before, wish_in_limits = governor.instances, max(minimum, min(6, wish))
        after = governor.decide(wish, busy, now)
        governor.scaled(after, now)
        assert wish_in_limits <= after <= max(before, wish_in_limits)
        if after < before:
            recent = [(needed, was_busy) for until, needed, was_busy in past if now - until < 10]
            assert not busy
            assert all(after >= max(needed, was_busy) for needed, was_busy in recent)
        now += pause
        past.append((now, wish_in_limits, busy))
    governor.decide(0, False, now)
    assert governor.decide(0, False, now + 10) == minimum


def _survey(ledger, now, *counts, staffed=True, **details):
    ledger.end_survey(ledger.begin_survey(now), Survey(*counts, **details), now, staffed=staffed)


def _trigger(ledger, now, **fields):
    event = CloudQueueWorkDetectedTriggerEvent(storage_account="a", queue_name="jobs", **fields)
    ledger.trigger(event, now)


def test_leased_packs_stay_in_the_backlog_though_no_peek_shows_them():
    ledger = Ledger()
    _trigger(ledger, 0, payload_size=3000, messages=3)
    _survey(ledger, 1, 3)
    assert (ledger.items, ledger.ready, ledger.busy(1)) == (3000, 0, True)
    _survey(ledger, 3, 1)
    assert (ledger.items, ledger.rate) == (1000, 1000)


def test_a_survey_that_began_before_a_trigger_does_not_cancel_it():
    ledger = Ledger()
    ticket = ledger.begin_survey(0)
    _trigger(ledger, 0, payload_size=1, messages=1)
    ledger.end_survey(ticket, Survey(0), 0, staffed=True)
    assert (ledger.ready, ledger.wants_survey) == (1, True)


def test_a_running_cover_counts_as_work():
    ledger = Ledger()
    _trigger(ledger, 0, cover=10)
    _survey(ledger, 1, 0)
    assert (ledger.busy(9), ledger.busy(10)) == (True, False)


def test_messages_of_unknown_due_time_are_all_suspect_once_one_has_gone():
    ledger = Ledger()
    _survey(ledger, 0, 10, staffed=False)
    _survey(ledger, 1, 10)
    assert not ledger.busy(1)
    _survey(ledger, 2, 9)
    assert ledger.items == 9


def test_ready_work_that_was_counted_before_its_trigger_came_is_not_taken_for_delayed():
    ledger = Ledger()
    _trigger(ledger, 0, payload_size=1, messages=1, cover=5, due_in=600)
    _survey(ledger, 1, 2)
    _trigger(ledger, 2, payload_size=1, messages=1)
    _survey(ledger, 3, 2)
    _survey(ledger, 9, 2)
    assert ledger.busy(9)
