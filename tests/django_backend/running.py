"""Runs the project's listener on a thread."""

import asyncio
import contextlib
import threading


@contextlib.contextmanager
def serving(app):
    started = threading.Event()
    app.on_startup(started.set)
    thread = threading.Thread(target=lambda: asyncio.run(app.serve()), daemon=True)
    thread.start()
    try:
        assert started.wait(30)
        yield app
    finally:
        app.stop()
        thread.join()
