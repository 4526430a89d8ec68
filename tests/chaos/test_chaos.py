"""A small chaos run on each backend. `python -m tests.chaos` is the full one."""

import pytest

from tests.chaos.backends import BACKENDS
from tests.chaos.run import Plan, run


@pytest.mark.timeout(300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_kills_and_outages_lose_nothing_and_strand_nothing(backend, tmp_path):
    brief = {"short_wait": 2, "long_wait": 3, "longest_fault": 1, "largest_call": 700}
    plan = Plan(backend, items=2000, kills=2, outages=1, rounds=1, listeners=2, **brief)
    figures = run(plan, tmp_path)
    assert figures.acknowledged >= plan.items
    assert figures.passed, figures
