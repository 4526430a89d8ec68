"""The service that packs parcels. It reads only the fields that it needs."""

from pydantic import BaseModel

from examples.shop.orders import orders
from wakeq import Listener


class Parcel(BaseModel):
    number: int
    product: str
    quantity: int


app = Listener()


@app.on(orders.subscriber("warehouse", Parcel))
def pack(parcel: Parcel) -> None:
    print(f"warehouse: parcel {parcel.number} has {parcel.quantity} {parcel.product}", flush=True)
