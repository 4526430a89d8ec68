"""Jobs in the test kit."""

import pytest

from wakeq import Delivery, Harness, JobCancelled, JobStatus, Listener, Queue

squares, ended = Queue("squares", int, result=int), Queue("ended", JobStatus)


@pytest.fixture
def app():
    app = Listener()
    app.ran = []

    @app.on(squares)
    def square(number, delivery: Delivery):
        app.ran.append(number)
        delivery.report_progress(1)
        return number**2

    return app


def test_a_job_that_is_delivered_twice_runs_once(app):
    with Harness(app, deliver_twice=True) as harness:
        assert harness.submit(squares, 3, delay=3600).result() == 9
        assert app.publisher.submit(squares, 4, id="four").result() == 16
        harness.drain()
        assert app.ran == [3, 4]
        assert harness.job(squares, "four").status().progress == 1


def test_a_load_that_is_delivered_twice_counts_each_item_once(app):
    with Harness(app, deliver_twice=True) as harness:
        harness.submit_many(squares, range(10), id="a", then=ended)
        harness.drain()
        assert harness.outputs(ended) == [JobStatus("a", "done", 10, 10, 0)]
        assert harness.outputs(squares) == list(range(10))


def test_a_cancelled_job_does_not_run(app):
    with Harness(app) as harness:
        job = harness.submit(squares, 3, delay=3600)
        job.cancel()
        harness.drain()
        with pytest.raises(JobCancelled):
            job.result()
        assert app.ran == []
