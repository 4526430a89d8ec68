"""A single job: its states, its result, one run for each id, and how it is cleared out."""

import asyncio
import hashlib
import json
from datetime import timedelta

import pytest
from pydantic import BaseModel

from pubsub.errors import BlobNotFound
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers.errors import Unavailable
from wakeq import (
    AsyncPublisher,
    ConfigurationError,
    Delivery,
    JobCancelled,
    JobFailed,
    JobNotFound,
    JobStatus,
    PublishError,
    Queue,
    Reject,
    Retry,
)

DAY = 24 * 3600


class Report(BaseModel):
    text: str


reports = Queue("reports", int, result=Report)


async def serve(world, seconds=0, **options):
    """Start a listener whose result is as long as its item says. Gives it and what it has run."""
    app, ran = world.listener(**options), []

    @app.on(reports)
    async def report(size):
        ran.append(size)
        await asyncio.sleep(seconds)
        return Report(text="x" * size)

    await world.start(app)
    return app, ran


@virtual
async def test_a_job_waits_runs_and_gives_its_typed_result(world):
    await serve(world, seconds=10)
    job = await world.publisher.submit(reports, 2, id="r/1", delay=5)
    assert await job.status() == JobStatus("r/1", "waiting", 1, 0, 0)
    with pytest.raises(TimeoutError, match="'r/1' of queue 'reports' is still running after 9 s"):
        await job.result(9)
    assert await world.publisher.job(reports, "r/1").result() == Report(text="xx")
    assert await job.status() == JobStatus("r/1", "done", 1, 1, 0)


@virtual
async def test_racing_and_later_submits_of_one_id_give_one_run(world):
    (_, one), (_, other) = await serve(world, 1), await serve(world, 1)
    jobs = await asyncio.gather(*(world.publisher.submit(reports, n, id="a") for n in range(50)))
    results = [await job.result() for job in jobs]
    puts = len(world.made("put"))
    results.append(await (await world.publisher.submit(reports, 99, id="a")).result())
    await asyncio.sleep(60)
    [size] = one + other
    assert results == [Report(text="x" * size)] * 51
    assert len(world.made("put")) == puts


@virtual
async def test_a_publisher_that_stops_after_its_put_still_gives_one_run(world):
    async def no_commits(operation, args, call):
        if operation == "table-commit":
            raise Unavailable("down")
        return await call()

    tap, world.tap = world.tap, no_commits
    with pytest.raises(PublishError, match="safe to submit it again"):
        await world.publisher.submit(reports, 1, id="a")
    world.tap = tap
    _, ran = await serve(world)
    job = await world.publisher.submit(reports, 2, id="a")
    assert await job.result() == Report(text="x")
    assert ran == [1]


@virtual
async def test_a_dead_job_fails_with_its_reason_and_a_redrive_mends_it(world):
    app, broken = world.listener(), True

    @app.on(reports)
    async def report(size, delivery: Delivery):
        if delivery.attempt == 1:
            raise Retry(after=600)
        if broken:
            raise Reject("no such customer")
        return Report(text="mended")

    await world.start(app)
    job = await world.publisher.submit(reports, 1)
    await asyncio.sleep(30)
    assert (await job.status()).state == "waiting"
    with pytest.raises(JobFailed, match="no such customer") as failure:
        await job.result()
    assert failure.value.reason == (await world.admin.dead_letters(reports))[0].reason
    broken = False
    await world.admin.redrive(reports)
    await asyncio.sleep(700)
    assert await job.status() == JobStatus(job.id, "done", 1, 1, 0)
    assert await job.result() == Report(text="mended")


@virtual
async def test_a_result_of_the_wrong_type_fails_the_job_and_names_the_fix(world):
    app = world.listener()
    app.on(reports, max_attempts=1)(lambda size: "text")
    await world.start(app)
    with pytest.raises(JobFailed, match=r"refused a job's result.*result="):
        await (await world.publisher.submit(reports, 1)).result()


@virtual
async def test_an_ended_job_and_its_blob_are_cleared_out_and_then_nothing_is_read(world):
    app, ran = await serve(world)
    job = await world.publisher.submit(reports, 100_000, id="a")
    load = await world.publisher.submit_many(reports, [1, 2], keep=timedelta(days=1))
    await job.wait()
    await world.asleep(app)
    assert await world.admin.clear_orphans(reports, 0) == 0
    assert len((await job.result()).text) == 100_000
    head = json.loads((await world.records.get("jobs:reports", "job:a")).data)
    digest = hashlib.sha256(f"reports/{head['submissions'][0]}/a".encode()).hexdigest()
    blob = f"reports--results/{digest[:32]}"
    assert await world.blobs.get(blob)
    await asyncio.sleep(600)
    world.requests.clear()
    await asyncio.sleep(DAY - 1200)
    assert world.requests == []
    await asyncio.sleep(1200)
    with pytest.raises(JobNotFound):
        await load.status()
    await asyncio.sleep(6 * DAY)
    assert await world.records.scan("jobs:reports") == []
    with pytest.raises(BlobNotFound):
        await world.blobs.get(blob)
    world.requests.clear()
    await asyncio.sleep(DAY)
    assert world.requests == []
    await (await world.publisher.submit(reports, 3, id="a")).wait()
    assert ran[-1] == 3


@virtual
async def test_an_expired_id_is_free_even_if_no_listener_has_cleared_it_out(world):
    job = await world.publisher.submit(reports, 1, id="a", keep=60)
    await job.cancel()
    await asyncio.sleep(61)
    with pytest.raises(JobNotFound, match="'a' of queue 'reports' is unknown"):
        await job.wait()
    await world.publisher.submit(reports, 2, id="a")
    assert (await job.status()).state == "waiting"


@virtual
async def test_a_waiter_wakes_on_the_bus_and_hardly_reads(world):
    await serve(world, seconds=20)
    job, began = await world.publisher.submit(reports, 1), now()
    before = world.publisher.requests
    await job.wait()
    assert now() - began < 20.1
    assert world.publisher.requests - before <= 3


@virtual
async def test_with_no_bus_a_waiter_backs_off(world):
    await serve(world, seconds=20)
    job, began = await world.publisher.submit(reports, 1), now()
    async with AsyncPublisher(**world.settings | {"bus": "none"}) as other:
        await other.job(reports, job.id).wait()
        assert now() - began < 22.1
        assert other.requests < 25


@virtual
async def test_a_listeners_own_publisher_waits_on_its_subscription(world):
    await serve(world, seconds=20)
    app = world.listener()
    app.on(Queue("others"))(print)
    await world.start(app)
    job, began = await app.async_publisher.submit(reports, 1), now()
    await job.wait()
    assert now() - began < 20.1
    assert len(world.made("table-get")) < 8


@virtual
async def test_cancelling_stops_a_running_async_handler(world):
    app, ran = await serve(world, seconds=1000)
    job = await world.publisher.submit(reports, 1)
    await until(lambda: ran)
    assert (await job.cancel()).state == "cancelled"
    await world.asleep(app, timeout=20)
    with pytest.raises(JobCancelled):
        await job.result()
    depth = await world.admin.depth(reports)
    assert (depth.messages, depth.dead_letters, ran) == (0, 0, [1])
    assert await (await world.publisher.submit(reports, 2)).result() == Report(text="xx")


@virtual
async def test_a_cancelled_job_outlasts_its_delay(world):
    _, ran = await serve(world)
    await (await world.publisher.submit(reports, 1, delay=DAY, keep=60)).cancel()
    done = await world.publisher.submit(reports, 2, keep=60)
    await done.wait()
    assert (await done.cancel()).state == "done"
    await asyncio.sleep(DAY + 300)
    assert ran == [2]
    assert await world.records.scan("jobs:reports") == []


@virtual
async def test_progress_shows_in_the_status_at_a_bounded_cost(world):
    app = world.listener()

    @app.on(reports)
    async def report(size, delivery: Delivery):
        for step in range(1000):
            delivery.report_progress(step / 1000, f"page {step}")
            await asyncio.sleep(0.01)

    await world.start(app)
    job = await world.publisher.submit(reports, 1)
    await asyncio.sleep(5.5)
    status = await job.status()
    assert 0.4 < status.progress < 0.6
    assert (await job.wait()).note == "page 999"
    assert len(world.made("table-commit")) < 20


@virtual
async def test_what_cannot_be_a_job_is_refused_by_name(world):
    submit = world.publisher.submit
    async with AsyncPublisher(**world.settings, records=False) as without:
        with pytest.raises(ConfigurationError, match="A job of queue 'reports' needs records"):
            await without.submit(reports, 1)
    with pytest.raises(ConfigurationError, match="format='json'"):
        await submit(Queue("bare", int, format="json"), 1)
    for id in ("", "x" * 129, "a\nb"):
        with pytest.raises(ValueError, match="1 to 128 printable"):
            await submit(reports, 1, id=id)
    with pytest.raises(ValueError, match="keep must be"):
        await submit(reports, 1, keep=0)
    with pytest.raises(TypeError, match="then must be a queue of statuses"):
        await world.publisher.submit_many(reports, [1], then=reports)
    with pytest.raises(TypeError, match="submit_many takes an iterable"):
        await world.publisher.submit_many(reports, 1)
    assert world.requests == []


@virtual
async def test_plain_items_cost_no_request_about_jobs(world):
    app, ran = await serve(world)
    await world.publisher.publish(reports, 1)
    await world.asleep(app)
    assert ran == [1]
    assert [request for request in world.requests if "jobs:reports" in request] == []
