"""A user's program passes `mypy --strict`, and mistakes in it do not."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Each `type: ignore` marks a mistake: --strict fails on one that is not needed.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from typing import Any, assert_type

from pydantic import BaseModel

from listener.fibers import PoolFiber
from wakeq import STOP, Admin, AsyncPublisher, Call, DeadLetter, Delivery, Harness, Listener
from wakeq import AsyncJob, Job, JobStatus, Publisher, Queue, QueueState


class Charge(BaseModel):
    cents: int


class Line(BaseModel):
    text: str


charges = Queue("charges", Charge, id=lambda charge: charge.cents)
lines = Queue("lines", Line)
either = Queue("either", Charge | Line)
assert_type(charges, Queue[Charge])
assert_type(either, Queue[Charge | Line])
assert_type(Queue("lists", list[int]), Queue[list[int]])
assert_type(Queue("anything"), Queue[Any])
reports = Queue("reports", Charge, result=Line)
assert_type(reports, Queue[Charge, Line])
assert_type(Queue("maybes", Charge, result=Line | None), Queue[Charge, Line | None])
one_argument: Queue[Charge] = reports
ended = Queue("ended", JobStatus)
app = Listener(max_idle=timedelta(seconds=5), storage="./data")
one, line = Charge(cents=1), Line(text="")


@app.middleware
@contextmanager
def tenant(call: Call) -> Iterator[None]:
    assert_type(call.headers.get("tenant"), str | None)
    yield


@asynccontextmanager
async def session(call: Call) -> AsyncIterator[None]:
    yield


@app.on(charges, concurrency=8, middleware=[tenant, session], serial_by=lambda charge: charge.cents)
def plain(charge: Charge) -> int:
    return charge.cents


@app.on(charges)
async def awaited(charge: Charge, delivery: Delivery | None = None) -> str:
    return ""


@app.on(charges)
def with_delivery(charge: Charge, *, delivery: Delivery) -> None: ...


@app.on(charges)
def delivery_first(delivery: Delivery, charge: Charge) -> None: ...


@app.on(either)
def wider(item: BaseModel) -> None: ...


@app.on_batch(charges, size=100)
def batch(items: list[Charge], deliveries: list[Delivery]) -> None: ...


@app.on(charges, output=lines)
def generator(charge: Charge) -> Iterator[Line]:
    yield line


@app.on(charges, output=lines)
async def async_generator(charge: Charge) -> AsyncIterator[Line]:
    yield line


@app.on(charges, output=lines)
async def maybe(charge: Charge) -> Line | None:
    return None


@app.on(charges, output=lines)
def several(charge: Charge) -> list[Line]:
    return []


app.on(charges)(lambda charge: charge.cents)


class Ledger:
    def on_next(self, charge: Charge) -> None: ...


app.on(charges)(Ledger().on_next)
app[charges].subscribe(Ledger(), fiber=PoolFiber()).dispose()
app[charges].subscribe(lambda charge: charge.cents)
app[charges].on_queue_empty(lambda idle: STOP if idle > 3 else 0.5)
assert_type(app[charges].query_state(), QueueState)


@app[charges].on_work_detected
@app.on_startup
@app.on_shutdown
async def hook() -> None: ...


@app.on_dead_letter
def mourn(letter: DeadLetter) -> bool:
    return True


async def calls(delivery: Delivery, publisher: Publisher, later: AsyncPublisher) -> None:
    assert_type(plain(charge=one), int)
    assert_type(await awaited(charge=one), str)
    assert_type(generator(one), Iterator[Line])
    assert_type(await maybe(one), Line | None)
    assert_type(mourn(letter=Admin().dead_letters(charges, limit=1)[0]), bool)
    with_delivery(one, delivery=delivery)
    delivery_first(delivery, charge=one)
    batch(items=[one], deliveries=[delivery])
    await hook()
    assert_type(publisher.publish(charges, one, delay=30), str)
    assert_type(publisher.publish_many(charges, [one]), int)
    assert_type(publisher.publish(either, line), str)
    assert_type(await later.publish_many(lines, async_generator(one)), int)
    assert_type(Harness(app).outputs(lines), list[Line])
    assert_type(publisher.submit(reports, one, id="a"), Job[Line])
    assert_type(publisher.job(reports, "a").result(timeout=5), Line)
    assert_type(publisher.submit(charges, one).result(), Any)
    assert_type(publisher.submit_many(reports, [one], then=ended).wait(), JobStatus)
    assert_type(await later.submit(reports, one), AsyncJob[Line])
    assert_type(await later.job(reports, "a").result(), Line)
    assert_type(app.publisher.submit(reports, one).result(), Line)
    assert_type(Harness(app).submit(reports, one).result(), Line)

    publisher.submit(reports, line)  # type: ignore[misc]
    publisher.submit_many(reports, [one], then=lines)  # type: ignore[arg-type]
    plain(line)  # type: ignore[arg-type]
    publisher.publish(charges, line)  # type: ignore[misc]
    publisher.publish_many(charges, [line])  # type: ignore[misc]
    await later.publish(charges, {"cents": 1})  # type: ignore[misc]
    await later.publish_many(charges, async_generator(one))  # type: ignore[misc]
    app.publisher.publish(lines, one)  # type: ignore[misc]
    Harness(app).publish(charges, line)  # type: ignore[misc]
    Admin().depth("charges")  # type: ignore[arg-type]


@app.on(lines)  # type: ignore[arg-type]
def wrong_item(charge: Charge) -> None: ...


@app.on(either)  # type: ignore[arg-type]
async def too_narrow(charge: Charge) -> None: ...


@app.on_batch(charges)  # type: ignore[arg-type]
def not_a_list(charge: Charge) -> None: ...


@app.on(charges, output=lines)  # type: ignore[arg-type]
def wrong_output(charge: Charge) -> Iterator[Charge]:
    yield charge


app[lines].subscribe(Ledger())  # type: ignore[arg-type]
app.middleware(plain)  # type: ignore[type-var]
app.on_dead_letter(plain)  # type: ignore[type-var]
app.on(charges, concurency=8)  # type: ignore[call-overload]
Publisher(store="./data")  # type: ignore[call-arg]
"""


def test_a_users_program_checks_and_each_mistake_in_it_is_caught(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # Only the program is judged; the project's own check covers what it imports.
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/user_program"]
    command = [sys.executable, "-m", "mypy", *options, program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
