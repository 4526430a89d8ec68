"""Runs real publishers and listeners on virtual time, under seeded faults."""
