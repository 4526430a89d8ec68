"""Handles charges, and sleeps when there are none. Uses ./.wakeq unless WAKEQ_STORAGE is set."""

import os

from pydantic import BaseModel

from wakeq import Listener, Queue

STORAGE = os.environ.get("WAKEQ_STORAGE", "./.wakeq")


class Charge(BaseModel):
    account: str
    cents: int


charges = Queue("charges", Charge)
app = Listener(storage=STORAGE)


@app.on(charges)
def bill(charge: Charge) -> None:
    print(f"billed {charge.account!r} {charge.cents} cents\n", end="", flush=True)


if __name__ == "__main__":
    app.run()
