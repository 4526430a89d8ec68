"""The two processes of `wakeq demo`. Each reports in JSON Lines, and ends when its input does."""

import asyncio
import json
import sys
import threading
import time
from dataclasses import asdict

from listener import Listener
from pubsub import Publisher, Queue

_WORK = 0.02
_REPORT_EVERY = 0.02

orders = Queue("orders", dict[str, float])


def _report(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def listen(folder: str) -> None:
    app = Listener(storage=folder, bus=folder, max_idle=0.5, shutdown_timeout=1)
    latencies: list[float] = []

    @app.on(orders)
    async def handle(order: dict[str, float]) -> None:
        latencies.append(time.time() - order["published"])
        await asyncio.sleep(_WORK)

    def report_state() -> None:
        while True:
            _report(
                **asdict(app[orders].query_state()), wake_up=latencies[0] if latencies else None
            )
            time.sleep(_REPORT_EVERY)

    def stop_at_end_of_input() -> None:
        sys.stdin.read()
        app.stop()

    threading.Thread(target=report_state, daemon=True).start()
    threading.Thread(target=stop_at_end_of_input).start()
    app.run()


def publish(folder: str) -> None:
    """One item at the first line of input; the second line says how many more."""
    with Publisher(storage=folder, bus=folder) as publisher:
        # Connect first, as any long-lived publisher has: the wake-up is what gets timed.
        publisher.publish(Queue("unheard"), {})
        orders.codec.encode({})
        sys.stdin.readline()
        publisher.publish(orders, {"published": time.time()})
        burst = int(sys.stdin.readline() or 0)
        publisher.notify(orders, payload_size=burst, cover=1)
        publisher.publish_many(
            orders, ({"published": time.time()} for _ in range(burst)), pack=False
        )
        sys.stdin.read()


if __name__ == "__main__":
    {"listener": listen, "publisher": publish}[sys.argv[1]](sys.argv[2])
