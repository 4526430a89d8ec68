"""The work behind `wakeq demo --ui`: a small shop with something for each page to show."""

import asyncio
import contextlib
import itertools
import random
import time
from datetime import datetime, timedelta

from pydantic import BaseModel

from listener import Listener, Reject
from pubsub import Publisher, Queue
from pubsub.topics import NoSubscribers, Topic

FIRST_JOB = "report-1"

_COUNTRIES = {"DE": {"vat_rate": 0.19}, "FR": {"vat_rate": 0.2}, "CH": {}}
_CUSTOMERS = ["ada", "grace", "edsger", "barbara", "donald"]


class Order(BaseModel):
    number: int
    customer: str
    country: str
    cents: int


orders = Topic("orders", Order)
emails = Queue("emails", Order)
reminders = Queue("reminders", Order)
webhooks = Queue("webhooks", Order, key=lambda order: order.customer)
reports = Queue("reports", int)


def make_app(folder: str) -> Listener:
    app = Listener(storage=folder, bus=folder, shutdown_timeout=1)

    @app.on(orders.subscriber("billing"), max_attempts=2, retry_delay=1)
    def bill(order: Order) -> None:
        if order.cents > 49_000:
            raise Reject("the card was declined")
        _add_vat(order)

    async def take_a_moment(item: object) -> None:
        await asyncio.sleep(0.3)

    app.on(orders.subscriber("shipping"), concurrency=4)(take_a_moment)
    app.on(emails, concurrency=12)(take_a_moment)
    app.on(reminders)(take_a_moment)
    app.on(webhooks, concurrency=2)(take_a_moment)
    app.on(reports, concurrency=1)(take_a_moment)

    @app.cron("stock-count", "* * * * *")
    def count_stock(due: datetime) -> None:
        time.sleep(2)

    return app


def _add_vat(order: Order) -> int:
    return round(order.cents * (1 + _COUNTRIES[order.country]["vat_rate"]))


def take_orders(folder: str) -> None:
    dice, numbers = random.Random(1), itertools.count(1001)

    def new_orders(count: int) -> list[Order]:
        return [
            Order(
                number=next(numbers),
                customer=dice.choices(_CUSTOMERS, [8, 4, 2, 1, 1])[0],
                country=dice.choices(list(_COUNTRIES), [10, 8, 1])[0],
                cents=dice.randrange(500, 50_000),
            )
            for _ in range(count)
        ]

    with Publisher(storage=folder, bus=folder) as publisher:
        for second in itertools.count():
            if second % 60 == 0:
                publisher.submit_many(reports, range(150), id=f"report-{second // 60 + 1}")
            if second % 15 == 0:
                publisher.publish_many(emails, new_orders(dice.randrange(200, 450)), pack=False)
                publisher.publish_many(webhooks, new_orders(70))
                publisher.publish_many(reminders, new_orders(3), delay=timedelta(minutes=20))
            if second % 3 == 0:
                # The listener may not have added its subscribers yet.
                with contextlib.suppress(NoSubscribers):
                    publisher.publish_many(orders, new_orders(dice.randrange(10, 30)), pack=False)
            time.sleep(1)
