"""Carries OpenTelemetry's trace context from `publish` to the handler."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pubsub.wire import MAX_TRACE_LENGTH

_UNTRACED = contextlib.nullcontext()
_ID, _COUNT = "messaging.message.id", "messaging.batch.message_count"


def is_on() -> bool:
    unset = trace.ProxyTracerProvider | trace.NoOpTracerProvider
    return not isinstance(trace.get_tracer_provider(), unset)


def current() -> str | None:
    """The current context as an item carries it: `traceparent`, then any `tracestate`."""
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    whole = " ".join(carrier.values())
    return (whole if len(whole) <= MAX_TRACE_LENGTH else carrier["traceparent"]) or None


def sending(queue: str) -> AbstractContextManager[str | None]:
    """A span around a publish. Gives the context for its items to carry."""
    return _sending(queue) if is_on() else _UNTRACED


@contextlib.contextmanager
def _sending(queue: str) -> Iterator[str | None]:
    with _span("send", queue, trace.SpanKind.PRODUCER, None, [], {}):
        yield current()


def sent_one(item_id: str) -> None:
    trace.get_current_span().set_attribute(_ID, item_id)


def sent_many(count: int) -> None:
    trace.get_current_span().set_attribute(_COUNT, count)


def processing(
    queue: str, ids: list[str], traces: list[str | None]
) -> AbstractContextManager[object]:
    """A span around a handler: a child of its item's publish, or linked to those of a batch."""
    origins = [_context(carried) for carried in dict.fromkeys(traces) if carried]
    links = [trace.Link(trace.get_current_span(origin).get_span_context()) for origin in origins]
    about: dict[str, str | int] = {_ID: ids[0]} if len(ids) == 1 else {_COUNT: len(ids)}
    parent = origins[0] if len(origins) == 1 else Context()
    return _span("process", queue, trace.SpanKind.CONSUMER, parent, links, about)


def _context(carried: str) -> Context:
    parent, _, state = carried.partition(" ")
    carrier = {"traceparent": parent, "tracestate": state}
    return TraceContextTextMapPropagator().extract(carrier, Context())


@contextlib.contextmanager
def _span(
    operation: str,
    queue: str,
    kind: trace.SpanKind,
    parent: Context | None,
    links: list[trace.Link],
    about: dict[str, str | int],
) -> Iterator[None]:
    attributes = {
        "messaging.system": "wakeq",
        "messaging.destination.name": queue,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        **about,
    }
    tracer = trace.get_tracer("wakeq")
    with tracer.start_as_current_span(
        f"{operation} {queue}", parent, kind, attributes, links
    ) as span:
        try:
            yield
        except Exception as error:
            name = f"{type(error).__module__}.{type(error).__qualname__}"
            span.set_attribute("error.type", name.removeprefix("builtins."))
            raise
