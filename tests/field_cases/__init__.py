"""Faults that users of similar systems have reported, each as a test of publisher and listener."""
