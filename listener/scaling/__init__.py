"""Scales worker processes from zero."""
