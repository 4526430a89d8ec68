"""The items that the samples hold."""

import base64
import hashlib
from datetime import UTC, datetime
from decimal import Decimal

from pydantic import BaseModel

from pubsub import Queue


class Charge(BaseModel):
    account: str
    amount: Decimal
    at: datetime
    note: bytes = b""


def charge(n, note=b""):
    at = datetime(2025, 6, 1, 12, 30, tzinfo=UTC)
    return Charge(account=f"Zoë <{n}>", amount=Decimal(f"{n}.10"), at=at, note=note)


charges = Queue("charges", Charge)
ONE = charge(1)
BINARY = charge(2, b"\x00\xff")
LARGE = charge(3, base64.b64encode(hashlib.shake_128(b"large").digest(48_000)))
MANY = [charge(n) for n in range(100, 400)]
HEADERS = {"request_id": "r-17", "tenant": "Zoë <&>"}
TRACED_HEADERS = {
    "tenant": "acme",
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "tracestate": "shop=1",
}
