"""Runs the examples as their users would."""
