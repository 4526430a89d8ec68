"""Observers of triggers and of your own events. Uses ./.wakeq unless WAKEQ_BUS is set."""

import os
import threading
from decimal import Decimal

from pydantic import BaseModel

from listener.fibers import PoolFiber
from triggers import CloudQueueWorkDetectedTriggerEvent, EventBus

heard = threading.Semaphore(0)


class PriceChanged(BaseModel):
    product: str
    price: Decimal


class PriceWatcher:
    def __init__(self) -> None:
        self.prices: list[Decimal] = []

    def on_next(self, event: PriceChanged) -> None:
        self.prices.append(event.price)
        print(f"{event.product} now costs {event.price}")
        heard.release()

    def on_error(self, error: BaseException) -> None:
        print(f"watching prices failed: {error}")

    def on_completed(self) -> None:
        print(f"{len(self.prices)} prices seen, the lowest {min(self.prices, default=None)}")


def show_trigger(event: CloudQueueWorkDetectedTriggerEvent) -> None:
    print(f"work detected in {event.queue_name}: {event.payload_size} items")
    heard.release()


if __name__ == "__main__":
    events = [
        PriceChanged(product="tea", price=Decimal("2.10")),
        PriceChanged(product="tea", price=Decimal("1.95")),
        CloudQueueWorkDetectedTriggerEvent(
            storage_account="shop", queue_name="orders", payload_size=3
        ),
    ]
    # The observers share a fiber, so they take turns at the terminal.
    with PoolFiber() as terminal, EventBus(os.environ.get("WAKEQ_BUS", "./.wakeq")) as bus:
        bus.subscribe(PriceWatcher(), PriceChanged, fiber=terminal)
        bus.subscribe(show_trigger, fiber=terminal)  # No event type means every queue's triggers.
        for event in events:
            bus.publish(event)  # Any process on the same bus could do this.
        for _ in events:
            heard.acquire()
