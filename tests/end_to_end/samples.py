"""Varied records, the same in every process, and a way to compare them across processes."""

import hashlib
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from pydantic import BaseModel, JsonValue

_TEXTS = ["", " ", "plain", 'a "quote" \\', "<a>&amp;]]>", "two\r\nlines\t", "\x00\x1b", "\uffff"]
_TEXTS += ["naïve", "日本語", "🦉", "\u2028", "wakeq:1:text:", "null"]
_SCALARS = [None, True, False, 0, -1, 2**63 - 1, -(2**63), 0.1, 1.0, 1e-300, 1.7e308, *_TEXTS]


class Record(BaseModel):
    n: int
    text: str
    amount: Decimal
    at: datetime
    data: JsonValue


def records(count):
    rng, start = random.Random(0), datetime(2020, 1, 1, tzinfo=UTC)
    for n in range(count):
        yield Record(
            n=n,
            text=rng.randbytes(20_000).hex() if n % 9973 == 0 else rng.choice(_TEXTS) * (n % 4),
            amount=Decimal(rng.getrandbits(40)).scaleb(-(n % 5)),
            at=start + timedelta(microseconds=rng.getrandbits(48)),
            data=_json(rng, depth=n % 4),
        )


def _json(rng, depth):
    if not depth:
        return rng.choice(_SCALARS)
    values = [_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.5 else {rng.choice(_TEXTS): value for value in values}


def digest(item):
    """Tells apart even what `==` does not, such as 1, 1.0 and True."""
    if isinstance(item, Record):
        item = ascii([item.n, item.text, item.amount, item.at.isoformat(), item.data])
    return hashlib.blake2b(item.encode(), digest_size=8).hexdigest()
