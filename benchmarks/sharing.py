"""Work shared between listeners, and between shards."""

from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure, send, wait_asleep

LIMIT = 50
"""Messages a second on one queue: low, so that CPU does not decide the outcome."""


class Crowd:
    """A publisher, and listeners that will be asleep when it publishes."""

    def __init__(self, site, listeners, items, **options):
        self._site, self._case = site, site.case(items)
        self._publisher = site.start("wakeq.publisher", self._case)
        self.listeners = site.start_many(listeners, "wakeq.worker", self._case, **options)
        go(self.listeners)

    def publish(self):
        """Gives the seconds from the publish to the last delete."""
        wait_asleep(self.listeners)
        began, _ = send(self._publisher, range(self._case.count))
        return self._site.finish(self._case, self.listeners) - began

    def states(self):
        return [listener.call("state") for listener in self.listeners]


def needless_requests(site, crowd):
    """The most storage requests that one listener made to find nothing, and to sleep again."""
    wait_asleep(crowd.listeners)
    before, counted = crowd.states(), site.proxy.requests()
    crowd.publish()
    wait_asleep(crowd.listeners)
    pairs = list(zip(before, crowd.states(), strict=True))
    if any(new.triggers == old.triggers for old, new in pairs):
        raise RuntimeError("a listener missed the trigger")
    # The proxy cannot tell listeners apart, but it can vouch for the sum of their own counts.
    if site.proxy.requests() - counted != 1 + sum(
        new.requests - old.requests for old, new in pairs
    ):
        raise RuntimeError("the listeners' counts of requests disagree with the proxy's")
    return max(new.requests - old.requests for old, new in pairs if not new.handled)


def limited_rate(azure, shards, per_shard):
    """Each shard has as much work in either case, so the allowance for bursts helps both alike."""
    with Site(azure) as site:
        case = site.case(shards * per_shard, shards=shards)
        site.fill("wakeq.publisher", case, pack=False)
        site.proxy.limit(LIMIT)
        return case.count / site.drain("wakeq.worker", case)


def run(quick):
    slow_items, sleepers, per_shard = (12, 4, 60) if quick else (60, 20, 200)
    results = Results()
    with local_azure() as azure:
        with Site(azure) as few, Site(azure) as many:
            three = Crowd(few, 3, slow_items, kind="slow", concurrency=2)
            crowd = Crowd(many, sleepers, 1, max_idle=1)
            wait_asleep(crowd.listeners)
            case = f"{slow_items} one-second items, 3 listeners with 2 slots"
            results.note(f"{case}: time", three.publish(), "{} s")
            shares = sorted(state.handled for state in three.states())
            results.note(f"{case}: the smallest share", shares[0])
            case = f"One item, {sleepers} sleeping listeners: most requests to find nothing"
            results.note(case, needless_requests(many, crowd))
        one, four = (limited_rate(azure, shards, per_shard) for shards in (1, 4))
    results.note(f"One shard, limited to {LIMIT} leases and deletes a second", one, "{} items/s")
    results.note("Four such shards, over one", four / one, "{}x")
    return [results]
