"""What the log says about an item that dies."""

import logging

import pytest

from tests.support.virtual import virtual
from wakeq import Queue, Reject, Retry

jobs = Queue("jobs", int)


def caused(error):
    error.__cause__ = KeyError("card")
    return error


@pytest.mark.parametrize(
    ("error", "has_traceback"),
    [
        (Reject("declined"), False),
        (Retry("declined"), False),
        (caused(Reject("declined")), True),
        (ValueError("declined"), True),
    ],
)
@virtual
async def test_only_an_error_gets_a_traceback_in_the_log(world, caplog, error, has_traceback):
    app = world.listener()

    @app.on(jobs, max_attempts=1)
    async def handle(item):
        raise error

    await world.publisher.publish(jobs, 1)
    await world.start(app)
    (line,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "declined" in line.getMessage()
    assert bool(line.exc_info) == has_traceback
    (letter,) = await world.admin.dead_letters(jobs)
    assert "in handle" in letter.traceback
