"""Moved to pubsub/jobs/waiting.py. This file goes once nothing imports it."""

from pubsub.jobs.waiting import JobWaiters as JobWaiters
