"""What a sleeping listener costs, watched from outside its process."""

import time

import psutil

from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure, send, wait_asleep


def run(quick):
    seconds = 3 if quick else 60
    with local_azure() as azure, Site(azure) as site:
        case = site.case(1001)
        publisher = site.start("wakeq.publisher", case)
        send(publisher, range(1000))
        listener = site.start("wakeq.worker", case, kind="def")
        go([listener])
        case.ledger.wait(range(1000))
        wait_asleep([listener])

        process, threads = psutil.Process(listener.process.pid), []
        requests, cpu, began = site.proxy.requests(), listener.call("cpu_seconds"), time.monotonic()
        for _ in range(seconds):
            time.sleep(1)
            threads.append(process.num_threads())
        share = (listener.call("cpu_seconds") - cpu) / (time.monotonic() - began)
        requests = site.proxy.requests() - requests

        send(publisher, range(1000, 1001))  # A dead listener would be as quiet.
        site.finish(case, [listener])

    results = Results()
    results.note(f"Storage requests in {seconds} s", requests)
    results.note("Threads, at the most", max(threads))
    results.note("CPU, of one core", 100 * share, "{}%")
    return [results]
