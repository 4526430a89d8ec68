"""Moved to pubsub/jobs/details.py. This file goes once nothing imports it."""

from pubsub.jobs.details import DetailedJobs as DetailedJobs
from pubsub.jobs.details import Details as Details
from pubsub.jobs.details import create_job as create_job
from pubsub.jobs.publisher import job_pack as job_pack
