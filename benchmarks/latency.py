"""The time from `publish` to the handler, for lone items and for a stream."""

import time
from statistics import median, quantiles

from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure, send, sleep_until, wait_asleep

GAP, STREAM_RATE = 3, 20


class Pair:
    """A publisher and a listener that have carried one item, so their connections are open."""

    def __init__(self, site, count, **options):
        self._site, self._case, self._sent = site, site.case(count + 1), []
        self._publisher = site.start("wakeq.publisher", self._case, callers=1)
        send(self._publisher, range(count, count + 1))
        self.listener = site.start("wakeq.worker", self._case, **options)
        go([self.listener])

    def publish(self):
        n = len(self._sent)
        self._sent.append(send(self._publisher, range(n, n + 1))[0])

    def finish(self):
        """Each item's latency in milliseconds, and the triggers that the listener got."""
        self._site.finish(self._case, [self.listener])
        times = self._case.ledger.times
        waits = [1000 * (times[n] - at) for n, at in enumerate(self._sent)]
        return waits, self.listener.call("state").triggers


def run(quick):
    lone_items, stream_seconds = (2, 3) if quick else (11, 25)
    with local_azure() as azure, Site(azure) as site:
        remote = Pair(site, lone_items, max_idle=1)
        stream = Pair(site, STREAM_RATE * stream_seconds)
        sdk = site.start("sdk.bare", site.case(1))
        sdk.call("put_and_get")
        wait_asleep([remote.listener, stream.listener])

        bare, began = [], time.monotonic()
        for n in range(lone_items):
            sleep_until(began + n * GAP)
            wait_asleep([remote.listener])
            time.sleep(0.2)  # Asking has stirred it.
            remote.publish()
            sleep_until(began + n * GAP + 2.2)
            bare.append(1000 * sdk.call("put_and_get"))

        began = time.monotonic() + 1
        for n in range(STREAM_RATE * stream_seconds):
            sleep_until(began + n / STREAM_RATE)
            stream.publish()
        remote_waits, triggers = remote.finish()
        stream_waits, stream_triggers = stream.finish()

    results, wake = Results(), median(remote_waits)
    results.note("Publish to a sleeping listener's handler, p50", wake, "{} ms")
    results.note("Bare SDK put plus get, p50", median(bare), "{} ms")
    results.note("The first over the second", wake / median(bare), "{}x")
    results.note(f"Triggers for {lone_items} items {GAP} s apart", triggers)
    flow = f"{STREAM_RATE} items a second for {stream_seconds} s"
    results.note(f"{flow}: triggers", stream_triggers)
    results.note(f"{flow}: latency, p95", quantiles(stream_waits, n=20)[-1], "{} ms")
    return [results]
