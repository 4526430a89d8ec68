"""The outbox publishes to a topic, and keeps a row that no subscriber has taken."""

import asyncio

import pytest
import sqlalchemy as sa

from tests.outbox.test_recovery import Shop
from tests.support.virtual import virtual
from tests.topics.test_topics import billing, items, mail, orders, serving
from triggers.errors import ConfigurationError


def shop_in(world, folder):
    engine = sa.create_engine(f"sqlite:///{folder}/shop.db")
    world.callback(engine.dispose)
    return Shop(world, engine)


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("delay", [0, 300])
@virtual
async def test_a_committed_item_reaches_every_subscriber(world, tmp_path, dies, delay):
    shop, runs = shop_in(world, tmp_path), await serving(world, billing, mail)
    await world.start(shop.listener(handles=False))
    item_id = await shop.commit(shop.outbox(), 7, queue=orders, dies=dies, delay=delay)
    await asyncio.sleep(60)
    assert bool(runs) == (not delay)
    await asyncio.sleep(delay)
    assert [run[:2] for run in runs["billing"] + runs["mail"]] == [(item_id, 7)] * 2
    assert not shop.rows()


@virtual
async def test_a_row_stays_until_its_topic_has_a_subscriber(world, tmp_path):
    shop = shop_in(world, tmp_path)
    await world.start(shop.listener(handles=False))
    await shop.commit(shop.outbox(), 7, queue=orders)
    await asyncio.sleep(120)
    assert shop.rows()
    runs = await serving(world, billing)
    await asyncio.sleep(60)
    assert items(runs["billing"]) == [7]
    assert not shop.rows()


@virtual
async def test_records_that_are_off_are_refused_inside_the_transaction(world, tmp_path):
    world.settings["records"] = False
    shop = shop_in(world, tmp_path)
    with pytest.raises(ConfigurationError, match="Topic 'orders' needs records"):
        await shop.commit(shop.outbox(), 7, queue=orders)
    assert not shop.rows()
