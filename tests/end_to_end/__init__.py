"""The whole product, in real processes. WAKEQ_TEST_FULL_SIZE=1 selects the full sizes."""
