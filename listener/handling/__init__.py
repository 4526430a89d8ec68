"""Runs users' handlers and observers on items."""
