"""Moved to pubsub/jobs/publisher.py. This file goes once nothing imports it."""

from pubsub.jobs.publisher import KEEP as KEEP
from pubsub.jobs.publisher import AsyncPublisher as AsyncPublisher
from pubsub.jobs.publisher import Publisher as Publisher
