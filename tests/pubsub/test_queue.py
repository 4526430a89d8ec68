"""Declaring a queue, and the names that follow from it."""

import pytest

from pubsub import Queue
from pubsub.stores.rules import check_queue


def test_names_fold_to_lower_case():
    assert Queue("Daily-Charges").name == "daily-charges"


@pytest.mark.parametrize(
    "name", ["ab", "a" * 64, "-abc", "abc-", "a--b", "a_b_c", "a b c", "abc\n", "\u212aey", None]
)
def test_an_illegal_name_is_refused_with_the_rule(name):
    with pytest.raises(ValueError, match="3 to 63 letters, digits and single hyphens"):
        Queue(name)


@pytest.mark.parametrize(
    "option",
    [{"shards": 0}, {"shards": 65}, {"shards": 2.0}, {"shards": True}, {"format": "xml"}],
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Queue("charges", **option)


def test_an_id_must_be_a_function():
    with pytest.raises(TypeError, match="id must be a function"):
        Queue("charges", id="account")


def test_the_first_shard_has_the_bare_name():
    queue = Queue("charges", shards=2)
    names = queue.shard_name(0), queue.shard_name(1), queue.poison_name
    assert names == ("charges", "charges-shard-1", "charges-poison")


def test_long_names_give_legal_and_distinct_derived_names():
    queues = [Queue("a" * 43 + "-" + "b" * length) for length in range(1, 20)]
    names = [n for q in queues for n in (q.poison_name, *map(q.shard_name, range(64)))]
    for name in names:
        check_queue(name)
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("name", ["charges-shard-1", "Charges-SHARD-63", "a" * 50 + "-shard-2"])
def test_a_name_that_another_queues_listener_would_take_for_a_shard_is_refused(name):
    with pytest.raises(ValueError, match="ends in -shard-<number>"):
        Queue(name)


@pytest.mark.parametrize("name", ["charges-poison", "shard-1", "eu-shard-1-out", "eu-shard1"])
def test_a_name_that_is_no_shards_is_allowed(name):
    assert Queue(name).name == name
