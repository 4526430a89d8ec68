"""A trace goes from `publish` to the handler, whatever happens to the message on the way."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from listener import Listener, Reject
from pubsub import InvalidItem, Publisher, Queue, wire
from tests.pubsub.publishing import packs_in
from tests.support.virtual import virtual
from tests.support.waiting import until

numbers, squares = Queue("numbers", int), Queue("squares", int)


@pytest.fixture
def spans(monkeypatch):
    """Gives the finished spans of a name. A provider set in earnest could never be unset."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


def current_trace():
    return trace.get_current_span().get_span_context().trace_id


async def publish_together(world, count):
    """One message, whose items belong to a trace each. Gives the trace of each item."""

    async def publish(n):
        with trace.get_tracer("test").start_as_current_span("request"):
            await world.publisher.publish(numbers, n)
            return current_trace()

    traces = await asyncio.gather(*map(publish, range(count)))
    assert await world.store.count("numbers") == 1
    return dict(enumerate(traces))


PUBLISHER = """
import sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from pubsub import Publisher, Queue

with Publisher() as publisher:
    trace.set_tracer_provider(TracerProvider())
    with trace.get_tracer("test").start_as_current_span("request") as span:
        publisher.publish(Queue(sys.argv[1]), 0)
        publisher.publish_many(Queue(sys.argv[1]), [1, 2])
print(span.get_span_context().trace_id)
"""


async def test_one_trace_spans_a_publisher_process_and_a_listener_process(env, queue_name, spans):
    app, seen = Listener(), []
    app.on(Queue(queue_name))(lambda item: seen.append(current_trace()))
    command = [sys.executable, "-c", PUBLISHER, queue_name]
    serving = asyncio.create_task(app.serve())
    try:
        origin = int(await asyncio.to_thread(subprocess.check_output, command, timeout=90))
        await until(lambda: len(spans(f"process {queue_name}")) == 3)
    finally:
        app.stop()
        await serving
    assert seen == [origin] * 3


@virtual
async def test_spans_are_named_by_the_messaging_conventions(world, spans):
    app = world.listener()
    app.on(numbers)(lambda n: None)
    item_id = await world.publisher.publish(numbers, 1)
    await world.start(app)
    await world.publisher.publish_many(numbers, range(3))
    (send, send_many), process = spans("send numbers"), spans("process numbers")[0]

    def named(operation, **more):
        return {
            "messaging.system": "wakeq",
            "messaging.destination.name": "numbers",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            **more,
        }

    assert (send.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert send.attributes == named("send", **{"messaging.message.id": item_id})
    assert send_many.attributes == named("send", **{"messaging.batch.message_count": 3})
    assert process.attributes == named("process", **{"messaging.message.id": item_id})
    assert process.parent.span_id == process.links[0].context.span_id == send.context.span_id


def test_a_failed_publish_marks_its_span(spans, tmp_path):
    with Publisher(storage=tmp_path) as publisher, pytest.raises(InvalidItem):
        publisher.publish(numbers, "x")
    [send] = spans("send numbers")
    assert send.status.status_code is StatusCode.ERROR
    assert send.attributes["error.type"] == "pubsub.errors.InvalidItem"


@virtual
async def test_each_item_of_a_pack_keeps_its_trace_through_retries_and_a_redrive(world, spans):
    traces, app, seen = await publish_together(world, 4), world.listener(), []

    @app.on(numbers)
    async def handle(n):
        seen.append((n, current_trace()))
        if n == 2 and len(seen) < 7:
            raise Reject if len(seen) == 6 else KeyError

    await world.start(app)
    await world.admin.redrive(numbers)
    await world.asleep(app)
    assert sorted(seen) == [(n, traces[n]) for n in (0, 1, 2, 2, 2, 2, 3)]
    errors = [span.attributes.get("error.type") for span in spans("process numbers")]
    assert [e for e in errors if e] == ["KeyError", "KeyError", "listener.delivery.Reject"]


@pytest.mark.parametrize("crashes", [0, 1])
@virtual
async def test_traces_survive_splits_for_slowness_and_for_crashes(world, spans, crashes):
    traces, app, seen = await publish_together(world, 12), world.listener(), {}
    if crashes:  # As a listener that died while running the pack alone leaves it.
        [message] = await world.store.lease("numbers", 1, 1)
        note = wire.encode(replace(wire.decode(message), alone=True))
        await world.store.update("numbers", message.id, message.receipt, 0, note)

    @app.on(numbers, concurrency=1)
    async def handle(n):
        seen[n] = current_trace()
        await asyncio.sleep(0 if crashes else 2)

    world.requests.clear()
    world.serve(app)
    await world.asleep(app)
    assert len(world.made("put")) > 1
    assert seen == traces


@virtual
async def test_a_batch_links_to_the_trace_of_each_of_its_items(world, spans):
    traces, app = await publish_together(world, 5), world.listener()
    app.on_batch(numbers)(lambda batch: None)
    await world.start(app)
    [process] = spans("process numbers")
    assert {link.context.trace_id for link in process.links} == set(traces.values())
    assert (process.parent, process.attributes["messaging.batch.message_count"]) == (None, 5)


def returning(n):
    return n * n


def yielding(n):
    yield n * n


async def yielding_async(n):
    yield n * n


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("square", [returning, yielding, yielding_async])
@virtual
async def test_an_output_continues_the_trace_of_its_input(world, spans, square, timeout):
    traces, app, seen = await publish_together(world, 4), world.listener(), {}
    app.on(numbers, output=squares, timeout=timeout)(square)
    app.on(squares)(lambda n: seen.update({n: current_trace()}))
    await world.start(app)
    assert seen == {n * n: origin for n, origin in traces.items()}
    parents = {span.parent.span_id for span in spans("process squares")}
    assert parents == {span.context.span_id for span in spans("process numbers")}


@virtual
async def test_a_publish_from_a_blocking_handler_continues_its_trace(world, spans):
    traces, app, seen = await publish_together(world, 3), world.listener(), {}
    app.on(numbers)(lambda n: app.publisher.publish(squares, n))
    app.on(squares)(lambda n: seen.update({n: current_trace()}))
    await world.start(app)
    assert seen == traces


@pytest.mark.parametrize(("entries", "kept"), [(2, 2), (30, 0)])
@virtual
async def test_vendor_state_is_carried_unless_it_is_long(world, spans, entries, kept):
    state = trace.TraceState([(f"vendor{n}", "x" * 100) for n in range(entries)])
    remote = trace.SpanContext(1, 1, True, trace.TraceFlags(1), state)
    with trace.use_span(trace.NonRecordingSpan(remote)):
        await world.publisher.publish(numbers, 1)
    app = world.listener()
    app.on(numbers)(lambda n: None)
    await world.start(app)
    [process] = spans("process numbers")
    assert (process.context.trace_id, len(process.context.trace_state)) == (1, kept)


@virtual
async def test_an_item_with_no_usable_trace_starts_its_own(world, spans):
    await world.store.create("numbers")
    for text in ("1", wire.encode(wire.Pack(["a"], 1, [b"2"], [{"traceparent": "not a trace"}]))):
        await world.store.put("numbers", text)
    app = world.listener()
    app.on(numbers)(lambda n: None)
    await world.start(app)
    assert [(span.parent, span.links) for span in spans("process numbers")] == [(None, ())] * 2


@virtual
async def test_with_no_tracer_messages_carry_no_traces(world):
    await world.publisher.publish(numbers, 1)
    await world.publisher.publish_many(numbers, [1, 2])
    assert [pack.headers for pack in await packs_in(world.store, "numbers")] == [None, None]
