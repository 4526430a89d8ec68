"""`wakeq.django.worker:app`: the listener of the project that DJANGO_SETTINGS_MODULE names."""

import django
from django.apps import apps

from wakeq.django.handlers import get_worker

if not apps.ready:
    django.setup()

app = get_worker()
