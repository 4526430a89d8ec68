"""The service that confirms orders. Its dead letters are its own, and hold up no other service."""

from examples.shop.orders import Order, orders
from wakeq import Listener, Reject

app = Listener()


@app.on(orders.subscriber("mail"))
async def confirm(order: Order) -> None:
    if order.email.endswith(".invalid"):
        raise Reject(f"there is no mailbox {order.email!r}")
    print(f"mail: order {order.number} is confirmed to {order.email!r}", flush=True)
