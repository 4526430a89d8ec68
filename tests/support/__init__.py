"""The test rig: local services, a faulty network, and ways to wait."""
