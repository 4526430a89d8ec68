"""The signature that is called decides what a handler gets, however `Delivery` is annotated."""

import functools
from collections.abc import Sequence
from typing import Annotated, Optional

import pytest
from typing_extensions import TypeAliasType

import listener
from listener import Delivery
from pubsub import Queue
from tests.support.virtual import virtual

jobs = Queue("jobs", int)
DeliveryAlias = TypeAliasType("DeliveryAlias", Delivery)
DeliveriesAlias = TypeAliasType("DeliveriesAlias", list[Delivery])


async def handle_one_item(world, handler, *, batch=False):
    app = world.listener()
    (app.on_batch if batch else app.on)(jobs, max_attempts=1)(handler)
    await world.publisher.publish(jobs, 7)
    await world.start(app)
    assert [letter.reason for letter in await world.admin.dead_letters(jobs)] == []


def supplies_db(fn):
    @functools.wraps(fn)
    def wrapper(item):
        return fn(item, "db")

    return wrapper


def supplies_db_async(fn):
    @functools.wraps(fn)
    async def wrapper(item):
        return fn(item, "db")

    return wrapper


def supplies_db_by_keyword(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, db="db", **kwargs)

    return wrapper


def passes_through(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("decorate", [supplies_db, supplies_db_async, supplies_db_by_keyword])
@virtual
async def test_a_decorator_may_supply_an_argument(world, decorate):
    seen = []

    def handle(item: int, db: str):
        seen.append((item, db))

    await handle_one_item(world, decorate(handle))
    assert seen == [(7, "db")]


@virtual
async def test_a_decorator_may_supply_an_argument_and_pass_a_delivery_through(world):
    seen = []

    @supplies_db_by_keyword
    def handle(item: int, delivery: Delivery, db: str):
        seen.append((item, delivery.attempt, db))

    await handle_one_item(world, handle)
    assert seen == [(7, 1, "db")]


@pytest.mark.parametrize("outer", [lambda fn: fn, passes_through], ids=["alone", "wrapped again"])
@virtual
async def test_a_decorator_may_take_a_delivery_that_the_function_lacks(world, outer):
    seen = []

    def handle(item: int):
        seen.append(item)

    @functools.wraps(handle)  # This replaces the annotations below with those above.
    def wrapper(item: int, delivery: Delivery):
        seen.append(delivery.attempt)
        handle(item)

    await handle_one_item(world, outer(wrapper))
    assert seen == [1, 7]


@virtual
async def test_a_decorator_that_takes_no_delivery_is_given_none(world):
    seen = []

    @supplies_db
    def handle(item: int, delivery: Delivery):
        seen.append((item, delivery))

    await handle_one_item(world, handle)
    assert seen == [(7, "db")]


@pytest.mark.parametrize("is_async", [False, True])
@virtual
async def test_wrappers_that_pass_everything_through_pass_a_delivery_only_if_wanted(
    world, is_async
):
    seen = []

    def plain(item: int):
        seen.append(item)

    async def with_delivery(item: int, about: Delivery):
        seen.append((item, about.attempt))

    handler = with_delivery if is_async else plain
    await handle_one_item(world, passes_through(passes_through(handler)))
    assert seen == [(7, 1) if is_async else 7]


def handler_annotated(annotation, seen, names):
    """A handler whose module has only `names`, and whose parameter's name gives no hint."""
    module = {"seen": seen, **names}
    exec("def handle(item, about): seen.append(about)", module)
    module["handle"].__annotations__["about"] = annotation
    return module["handle"]


IMPORTED = {
    "Annotated": Annotated,
    "Delivery": Delivery,
    "Optional": Optional,
    "Renamed": Delivery,
    "Sequence": Sequence,
    "listener": listener,
}


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Delivery, "a note"],
        Annotated[Delivery | None, "a note"],
        Optional[Delivery],  # noqa: UP045
        Optional["Delivery"],
        DeliveryAlias,
        "Delivery",
        "'Delivery'",
        "Renamed",
        "listener.Delivery",
        "Annotated[Delivery, 'a note']",
        "Optional[Delivery]",
    ],
    ids=repr,
)
@virtual
async def test_a_delivery_is_found_however_it_is_annotated(world, annotation):
    seen = []
    await handle_one_item(world, handler_annotated(annotation, seen, IMPORTED))
    assert [delivery.attempt for delivery in seen] == [1]


@pytest.mark.parametrize(
    "annotation",
    [
        Sequence[Delivery],
        list["Delivery"],
        list[Delivery] | None,
        Annotated[list[Delivery], "a note"],
        DeliveriesAlias,
        "Sequence[Delivery]",
    ],
    ids=repr,
)
@virtual
async def test_the_deliveries_of_a_batch_are_found_however_they_are_annotated(world, annotation):
    seen = []
    await handle_one_item(world, handler_annotated(annotation, seen, IMPORTED), batch=True)
    assert [[delivery.attempt for delivery in batch] for batch in seen] == [[1]]


@pytest.mark.parametrize(
    "annotation",
    ["Delivery", "Delivery | None", "wakeq.Delivery", "list[Delivery]", "Sequence[Delivery]"],
)
@virtual
async def test_a_delivery_is_found_when_only_type_checkers_import_it(world, annotation):
    seen, batch = [], "[" in annotation
    await handle_one_item(world, handler_annotated(annotation, seen, {}), batch=batch)
    assert [delivery.attempt for delivery in (seen[0] if batch else seen)] == [1]
