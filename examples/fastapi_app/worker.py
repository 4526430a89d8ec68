"""Ships the orders that web.py takes. Uses ./.wakeq unless WAKEQ_STORAGE is set."""

import os

from pydantic import BaseModel, Field

from wakeq import Delivery, Listener, Queue

STORAGE = os.environ.get("WAKEQ_STORAGE", "./.wakeq")


class Order(BaseModel):
    product: str = Field(min_length=1, max_length=100)
    quantity: int = Field(gt=0)


orders = Queue("orders", Order)
app = Listener(storage=STORAGE)


@app.on(orders)
async def ship(order: Order, delivery: Delivery) -> None:
    print(f"order {delivery.id}: shipping {order.quantity} of {order.product!r}", flush=True)


if __name__ == "__main__":
    app.run()
