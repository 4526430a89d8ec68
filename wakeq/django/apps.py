"""Declares the Django application, which brings the outbox's table and the worker's command."""

from django.apps import AppConfig


class WakeqConfig(AppConfig):
    name = "wakeq.django"
    label = "wakeq"
