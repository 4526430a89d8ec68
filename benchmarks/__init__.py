"""wakeq's benchmarks: `python -m benchmarks [SECTION...] [--quick]`."""
