"""The rate of `publish_many` to a topic with three subscribers, against its rate to one queue."""

from statistics import median

from benchmarks.report import Results
from benchmarks.rig import Site, local_azure, send


def rates(site, count, rounds):
    """Items a second, to a queue and to a topic. The two take turns."""
    roles = "wakeq.publisher", "topics.publisher"
    publishers = [site.start(role, site.case(1)) for role in roles]

    def rate(publisher):
        began, ended = send(publisher, range(count))
        return count / (ended - began)

    for publisher in publishers:  # This opens the connections.
        send(publisher, range(count // 4))
    measured = [[rate(publisher) for publisher in publishers] for _ in range(rounds)]
    return [median(each) for each in zip(*measured, strict=True)]


def run(quick):
    count, rounds, results = *((2000, 1) if quick else (50_000, 5)), Results()
    with local_azure() as azure, Site(azure) as remote, Site() as folder:
        for name, site in [("Azurite", remote), ("Embedded", folder)]:
            queue, topic = rates(site, count, rounds)
            results.note(f"{name}: `publish_many` to one queue", queue, "{} items/s")
            results.note(f"{name}: to three subscribers", topic, "{} items/s")
            results.note(f"{name}: the second over the first", 100 * topic / queue, "{}%")
    return [results]
