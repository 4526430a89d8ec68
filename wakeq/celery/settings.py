"""Reads `broker_transport_options`, and keeps the connections that a process's channels share."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from listener.options import HandlerOptions
from pubsub import Admin, Publisher
from pubsub.settings import Options, read_settings
from triggers import ConfigurationError
from triggers._runtime.forks import PerProcess
from wakeq.celery.bus_queues import BusQueues

_FOR_CONNECTING = Options.__optional_keys__
_FOR_LEASING = {"lease", "max_attempts", "poll"}
_FOR_PUBLISHING = {*_FOR_CONNECTING, "on_unannounced"}
_FOR_KOMBU = {
    "callback",
    "connect_retries_timeout",
    "errback",
    "interval_max",
    "interval_start",
    "interval_step",
    "max_retries",
}


class Broker:
    """One storage and one bus. Nothing connects until it is used, since Celery has yet to fork."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        known = _FOR_PUBLISHING | _FOR_LEASING
        if unknown := options.keys() - known - _FOR_KOMBU:
            raise ConfigurationError(
                f"wakeq does not know {min(unknown)!r} in broker_transport_options. Remove it; "
                f"the options are {', '.join(sorted(known))}"
            )
        self.connecting, self.leasing, self._publishing = (
            {name: value for name, value in options.items() if name in names}
            for names in (_FOR_CONNECTING, _FOR_LEASING, _FOR_PUBLISHING)
        )
        HandlerOptions.checked(**self.leasing)
        self.settings = read_settings(**self.connecting)
        self._bus_queues = PerProcess(lambda: BusQueues(self.settings.bus))
        self._publisher = PerProcess(lambda: Publisher(**self._publishing))

    @property
    def publisher(self) -> Publisher:
        return self._publisher.get()

    @property
    def bus_queues(self) -> BusQueues:
        return self._bus_queues.get()

    @cached_property
    def admin(self) -> Admin:
        return Admin(**self.connecting)


_brokers: dict[str, Broker] = {}


def broker_for(options: Mapping[str, Any]) -> Broker:
    """Celery opens many connections, and those with the same settings share one `Broker`."""
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith("WAKEQ_"))
    key = repr((sorted(options.items()), variables))
    return _brokers.get(key) or _brokers.setdefault(key, Broker(options))
