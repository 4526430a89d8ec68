"""The settings of a shop that runs on one machine, for development only."""

import os
import secrets
from pathlib import Path

FOLDER = Path(".wakeq").absolute()
FOLDER.mkdir(exist_ok=True)

SECRET_KEY = secrets.token_hex()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "examples.django_site.shop.views"
INSTALLED_APPS = ["wakeq.django", "examples.django_site.shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": FOLDER / "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},  # Writers then wait for each other.
    }
}

TASKS = {"default": {"BACKEND": "wakeq.django.Backend"}}
WAKEQ = {"storage": os.environ.get("WAKEQ_STORAGE", FOLDER)}
