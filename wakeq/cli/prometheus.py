"""The listener's metrics under Prometheus's names.

Not by way of OpenTelemetry's SDK, whose version and provider are the application's to choose.
"""

from collections.abc import Iterator, Mapping

from prometheus_client import REGISTRY, Histogram
from prometheus_client.core import Metric

from listener import telemetry


def export_to_prometheus() -> None:
    """Add them to the default registry, beside the process's and the application's own."""
    latency = Histogram(
        "wakeq_latency_seconds",
        telemetry.LATENCY_MEANING,
        _labels(telemetry.about("")),
        buckets=telemetry.LATENCY_BUCKETS,
    )
    telemetry.latency_observers.append(
        lambda queue, seconds: latency.labels(*telemetry.about(queue).values()).observe(seconds)
    )
    REGISTRY.register(_Collector())


class _Collector:
    def collect(self) -> Iterator[Metric]:
        for metric in telemetry.observed_metrics():
            name = metric.name.replace(".", "_")
            kind, suffix = ("counter", "_total") if metric.is_counter else ("gauge", "")
            family = Metric(name, metric.meaning, kind)
            for seen in metric.read():
                family.add_sample(name + suffix, _labels(seen.attributes or {}), seen.value)
            yield family


def _labels(attributes: Mapping[str, object]) -> dict[str, str]:
    return {name.replace(".", "_"): str(value) for name, value in attributes.items()}
