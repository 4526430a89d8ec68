"""All that the services share: the topic, and what an order holds."""

from pydantic import BaseModel

from wakeq import Topic


class Order(BaseModel):
    number: int
    email: str
    product: str
    quantity: int
    cents: int


orders = Topic("orders", Order, id=lambda order: order.number)
