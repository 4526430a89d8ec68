"""The listener's decisions. None of them does I/O, and each file states its invariants."""
