"""Moved to pubsub/jobs/store.py. This file goes once nothing imports it."""

from pubsub.jobs.store import JobEnded as JobEnded
from pubsub.jobs.store import item_blob as item_blob
