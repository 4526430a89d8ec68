"""Takes orders over HTTP and leaves the slow part to worker.py."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException

from examples.fastapi_app.worker import STORAGE, Order, orders
from wakeq import AsyncPublisher, PublishError

# Safe to make before the server forks: each process opens connections of its own.
# If the bus is down, an order that is stored still counts as taken.
publisher = AsyncPublisher(storage=STORAGE, on_unannounced="log")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with publisher:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def take_order(order: Order) -> dict[str, str]:
    try:
        return {"id": await publisher.publish(orders, order)}
    except PublishError as error:
        raise HTTPException(503, "The order may not have been stored") from error
