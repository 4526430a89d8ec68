"""Keeps a topic's subscriber registered."""

from listener.consumer import Consumer
from listener.features import QueueFeature
from triggers._runtime.tasks import OnError


def features_for(consumer: Consumer, on_error: OnError) -> list[QueueFeature]:
    return []
