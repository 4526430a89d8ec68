"""The commands that wakeq adds to `manage.py`."""
