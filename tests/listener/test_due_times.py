"""When hidden messages are looked for."""

import math

import pytest

from listener.rules.due_times import DueTimes


def looks(*spans):
    """Every look that these spans ask for, each taken on time."""
    due, taken = DueTimes(), []
    for span in spans:
        due.add(*span)
    while (now := due.next_at) < math.inf:
        taken.append((now, due.take(now)))
    return taken


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param([], [], id="nothing hidden"),
        pytest.param([(5, 5, [0])], [(5, {0}), (6, {0})], id="again, for storage's own clock"),
        pytest.param([(5.1, 5.1, [0])], [(5.25, {0}), (6.25, {0})], id="never early"),
        pytest.param(
            [(5, 7, [1])], [(5, {1}), (6, {1}), (7, {1}), (8, {1})], id="each second of a span"
        ),
        pytest.param(
            [(5.1, 5.1, [0]), (5.2, 5.2, [1])],
            [(5.25, {0, 1}), (6.25, {0, 1})],
            id="close times share a look",
        ),
        pytest.param(
            [(60, 60, [1]), (5, 5, [0])],
            [(5, {0}), (6, {0}), (60, {1}), (61, {1})],
            id="in time order, and not between spans",
        ),
        pytest.param(
            [(5, 7, [0]), (5, 5, [0])],
            [(5, {0}), (6, {0}), (7, {0}), (8, {0})],
            id="a short span does not cut a long one that starts with it",
        ),
        pytest.param(
            [(5, 7, [0]), (6, 6, [1])],
            [(5, {0}), (6, {0, 1}), (7, {0, 1}), (8, {0, 1})],
            id="nor one that started before it",
        ),
    ],
)
def test_the_looks_that_spans_ask_for(spans, expected):
    assert looks(*spans) == expected


def test_nothing_is_due_before_its_time():
    due = DueTimes()
    due.add(5, 5, [0])
    assert due.take(4.99) == set()
    assert due.next_at == 5


def test_spans_that_passed_during_a_pause_get_one_look():
    due = DueTimes()
    due.add(5, 8, [0])
    due.add(20, 20, [1])
    assert due.take(100) == {0, 1}
    assert due.next_at == math.inf


def test_a_stream_of_due_times_costs_a_few_looks_a_second():
    stream = [(10 + n / 1000, 10 + n / 1000, [0]) for n in range(2000)]
    assert len(looks(*stream)) == 10
