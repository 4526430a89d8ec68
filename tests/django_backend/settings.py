"""The tests' project. The processes of one test learn its databases from the environment."""

import json
import os

SECRET_KEY = "tests"
INSTALLED_APPS = ["wakeq.django", "tests.django_backend.shop"]
DATABASES = json.loads(os.environ["TEST_DATABASES"])
TASKS = {
    "default": {"BACKEND": "wakeq.django.Backend", "QUEUES": ["default", "E_mail", "e.mail"]},
    "patient": {"BACKEND": "wakeq.django.Backend", "OPTIONS": {"max_attempts": 3, "lease": 1}},
    "hasty": {"BACKEND": "wakeq.django.Backend", "OPTIONS": {"max_attempts": 1, "timeout": 0.5}},
    "inline": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
