"""The promises hold in the simulation, and it notices when a rule is broken."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.families import FAMILIES, simulate

_GROUP = 25


@pytest.mark.parametrize(
    ("family", "first"),
    [(name, first) for name, family in FAMILIES.items() for first in family.seeds[::_GROUP]],
)
def test_the_promises_hold_under_faults(family, first):
    seeds = FAMILIES[family].seeds
    for seed in seeds[seeds.index(first) :][:_GROUP]:
        result = simulate(family, seed)
        assert not result.violation, str(result)


@pytest.mark.parametrize(
    ("family", "break_rule"),
    [(name, rule) for name, family in FAMILIES.items() for rule in family.broken_rules],
)
def test_a_broken_rule_is_noticed(family, break_rule, monkeypatch):
    break_rule(monkeypatch.setattr)
    kind = FAMILIES[family].broken_rules[break_rule]
    results = (simulate(family, seed) for seed in FAMILIES[family].seeds)
    result = next((one for one in results if (one.violation or "").startswith(kind)), None)
    assert result
    assert simulate(family, result.seed) == result


def test_the_command_replays_a_seed_as_it_ran_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--family", "wake", "--seed", "7"]
    root = Path(__file__).parents[2]
    replay = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert replay.stdout == f"{simulate('wake', 7)}\n"
    assert "publish of" in replay.stdout
