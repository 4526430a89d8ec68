"""The three promises hold in the simulation, and it notices when a rule is broken."""

import subprocess
import sys
from pathlib import Path

import pytest

from listener.consumer import LeasedMessage
from listener.rules.wake import Wake
from tests.simulation.broken_rules import BROKEN_RULES
from tests.simulation.world import simulate

SEEDS = range(300)
_GROUP = 25


def first_violation(kind):
    """The first of the suite's own seeds to end in this kind of violation."""
    outcomes = map(simulate, SEEDS)
    return next((o for o in outcomes if (o.violation or "").startswith(kind)), None)


@pytest.mark.parametrize("first", SEEDS[::_GROUP])
def test_the_promises_hold_under_faults(first):
    for seed in range(first, first + _GROUP):
        outcome = simulate(seed)
        assert not outcome.violation, str(outcome)


@pytest.mark.parametrize("break_rule", BROKEN_RULES)
def test_a_broken_rule_strands_work(break_rule, monkeypatch):
    break_rule(monkeypatch.setattr)
    outcome = first_violation("stranded")
    assert outcome
    assert simulate(outcome.seed) == outcome


def test_a_standing_poll_is_noticed(monkeypatch):
    init = Wake.__init__
    monkeypatch.setattr(Wake, "__init__", lambda *args, poll, **more: init(*args, poll=200, **more))
    assert first_violation("not idle")


def test_a_listener_that_never_sleeps_is_noticed(monkeypatch):
    monkeypatch.setattr(Wake, "_may_sleep", lambda wake, count: False)
    assert first_violation("not idle")


def test_settling_without_storing_the_pieces_is_noticed(monkeypatch):
    async def forget(message, piece):
        """The piece goes nowhere."""

    monkeypatch.setattr(LeasedMessage, "_store", forget)
    assert first_violation("lost")


def test_the_command_replays_a_seed_as_it_ran_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "7"]
    root = Path(__file__).parents[2]
    replay = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert replay.stdout == f"{simulate(7)}\n"
    assert "publish of" in replay.stdout
