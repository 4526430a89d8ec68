"""Jobs: work that you can ask about. listener/jobs.py runs them.

| File | Job |
|---|---|
| `publisher.py` | Submits jobs |
| `job.py` | Gives a caller a job's status and result |
| `state.py` | The rules: how each event changes a job |
| `store.py` | Reads and changes the rows |
| `waiting.py` | Wakes those who wait for a job |
| `details.py` | Keeps a job's item and runs too, for Django |
"""

from pubsub.jobs.job import AsyncJob, Job
from pubsub.jobs.publisher import KEEP, AsyncPublisher, Publisher
from pubsub.jobs.state import JobStatus
from pubsub.jobs.store import JobEnded
from pubsub.jobs.waiting import JobWaiters

__all__ = [
    "KEEP",
    "AsyncJob",
    "AsyncPublisher",
    "Job",
    "JobEnded",
    "JobStatus",
    "JobWaiters",
    "Publisher",
]
