"""Moved to pubsub/jobs/state.py. This file goes once nothing imports it."""

from pubsub.jobs.state import Head as Head
from pubsub.jobs.state import JobStatus as JobStatus
