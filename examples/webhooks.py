"""Webhooks: in order for each customer, at a rate for each partner, retried for three days."""

from datetime import timedelta
from urllib.request import Request, urlopen

from pydantic import BaseModel, HttpUrl

from wakeq import Delivery, Limit, Listener, Queue


class Hook(BaseModel):
    customer: str
    partner: str
    url: HttpUrl
    event: str


hooks = Queue("hooks", Hook, key=lambda hook: hook.customer)
per_partner = Limit(rate=10, per=1, by=lambda hook: hook.partner)
app = Listener()


@app.on(hooks, limit=per_partner, retry_for=timedelta(days=3))
def send(hook: Hook, delivery: Delivery) -> None:
    # Any error is retried, and the customer's later hooks wait. The id lets a partner drop repeats.
    headers = {"Content-Type": "application/json", "Webhook-Id": delivery.id}
    body = hook.model_dump_json(include={"customer", "event"}).encode()
    urlopen(Request(str(hook.url), body, headers), timeout=10).close()


if __name__ == "__main__":
    app.run()
