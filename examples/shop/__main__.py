"""The command: `python -m examples.shop` runs the web server and the other two services."""

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
import uvicorn

from examples.shop import database, web
from examples.shop.orders import orders
from listener.scaling import LocalProcesses
from wakeq import Admin


def main(port: Annotated[int, typer.Option(min=0, max=65535)] = 8000) -> None:
    """Run the shop on 127.0.0.1 until Ctrl-C."""
    Path(".wakeq").mkdir(exist_ok=True)
    os.environ.setdefault("WAKEQ_STORAGE", "./.wakeq")
    database.create_tables()
    with Admin() as admin:  # So that each service gets the first order, however late it starts.
        for service in "billing", "warehouse", "mail":
            admin.add_subscriber(orders.subscriber(service), wait=False)
    server = uvicorn.Server(uvicorn.Config(web.app, host="127.0.0.1", port=port))
    # Uvicorn raises a signal again once it has stopped, which would cut the services' stop short.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, server.handle_exit)
    asyncio.run(serve(server))


async def serve(server: uvicorn.Server) -> None:
    services = [
        LocalProcesses([sys.executable, "-m", "wakeq", "run", f"examples.shop.{name}:app"])
        for name in ("warehouse", "mail")
    ]
    try:
        for service in services:
            await service.scale(1)
        await server.serve()
    finally:
        await asyncio.gather(*(service.close() for service in services))


if __name__ == "__main__":
    typer.run(main)
