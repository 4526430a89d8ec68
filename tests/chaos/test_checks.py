"""The chaos run notices a broken promise, and excuses only what a lost lease explains."""

from pubsub.jobs.state import JobStatus
from tests.chaos import checks
from tests.chaos.checks import CutOff, Run


def run_of(name, began, ended, *, key=0, pid=1, failed=False):
    return Run(name, key, pid, 10, began, ended, failed)


def test_a_run_over_the_limit_is_excused_only_by_a_long_freeze_of_one_that_ran():
    runs = [run_of("a", 20, 22), run_of("b", 20, 22, pid=2), run_of("c", 21, 23, pid=2)]
    assert checks.over_limit(runs, 3, []) == []
    assert checks.over_limit(runs, 2, [CutOff(1, 19, 20), CutOff(3, 10, 20)]) == runs[2:]
    assert checks.over_limit(runs, 2, [CutOff(1, 14, 20)]) == []


def test_only_runs_of_one_key_overlap():
    runs = [run_of("a", 1, 3), run_of("b", 2, 4, key=1), run_of("c", 2, 4), run_of("d", 4, 5)]
    assert checks.key_overlaps(runs, []) == [runs[2]]


def test_an_item_must_wait_for_the_success_of_those_published_before_it():
    runs = [run_of("a", 5, 6, failed=True), run_of("b", 7, 8), run_of("a", 9, 10)]
    a, b = ("a", 0), ("b", 0)
    assert checks.overtaken(runs, [(0, 1, [a, b])], set()) == [runs[1]]
    assert checks.overtaken(runs, [(0, 1, [a]), (2, 3, [b])], set()) == [runs[1]]
    assert checks.overtaken(runs, [(0, 2, [a]), (1, 3, [b])], set()) == []
    assert checks.overtaken(runs, [(0, 1, [a, b])], {"a"}) == []


def test_a_job_must_count_each_item_once_and_only_when_it_has_finished():
    def is_right(total, done, dead, handled="ab"):
        status = JobStatus("a", "failed", total, done, dead)
        return checks.counts_are_right(status, "abc", True, set(handled), {"c"})

    assert is_right(3, 2, 1)
    assert not is_right(3, 2, 1, handled="a")
    assert not is_right(3, 3, 1, handled="abc")
    assert not is_right(2, 2, 0)
