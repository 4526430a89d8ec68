"""Takes orders over HTTP, and runs the billing service on the web server's own event loop.

POST /orders -> one transaction (stock, sale, outbox) -> the topic -> billing, warehouse, mail
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from examples.shop import billing
from examples.shop.database import Invoice, Product, Sale, engine, outbox
from examples.shop.orders import Order, orders


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    listening = asyncio.create_task(billing.app.serve())  # It leaves signals to the web server.
    try:
        yield
    finally:
        await asyncio.to_thread(outbox.close)
        billing.app.stop()
        await listening


app = FastAPI(title="Shop", lifespan=lifespan)


class Basket(BaseModel):
    email: str = Field(pattern=r"^[^@\s]+@[^@\s]+$", max_length=254)
    product: str = Field(pattern=r"^[a-z]+$", max_length=100)
    quantity: int = Field(gt=0, le=1000)


@app.post("/orders", status_code=201)
def take_order(basket: Basket) -> Order:
    with Session(engine) as session, session.begin():
        if not (product := session.get(Product, basket.product)):
            raise HTTPException(404, "We sell tea and coffee")
        session.add(sale := Sale(product=product.name, quantity=basket.quantity))
        session.flush()
        cents = product.cents * basket.quantity
        order = Order(number=sale.number, cents=cents, **basket.model_dump())
        outbox.publish(session, orders, order)
        take = update(Product).filter_by(name=product.name)
        try:
            session.execute(take.values(stock=Product.stock - basket.quantity))
        except IntegrityError:
            # This rolls the transaction back, so no service ever hears of the order.
            raise HTTPException(409, "There is not enough in stock") from None
    return order


@app.get("/orders/{number}")
def show_order(number: int) -> dict[str, object]:
    with Session(engine) as session:
        if not (0 < number < 2**31 and (sale := session.get(Sale, number))):
            raise HTTPException(404, "There is no such order")
        invoiced = session.get(Invoice, number) is not None
        return {"product": sale.product, "quantity": sale.quantity, "invoiced": invoiced}


@app.get("/health")
def health() -> dict[str, str]:
    """The web server would go on answering if its listener had failed, so ask the listener."""
    if (status := billing.app.status()) != "running":
        raise HTTPException(503, f"The billing listener is {status}")
    return {"status": status}
