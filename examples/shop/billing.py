"""The service that writes invoices. It shares the shop's database, and runs in the web process."""

from sqlalchemy.orm import Session

from examples.shop.database import Invoice, engine, outbox
from examples.shop.orders import Order, orders
from wakeq import Listener

app = Listener()
outbox.attach(app)  # It also sends the orders that a crash left in the outbox.


@app.on(orders.subscriber("billing"))
def write_invoice(order: Order) -> None:
    with Session(engine) as session, session.begin():
        # An order may arrive twice. It has one number, so it gets one invoice.
        session.merge(Invoice(number=order.number, cents=order.cents))
    print(f"billing: invoice {order.number} is for {order.cents} cents", flush=True)
