"""The processes that compile and run candidates, so that one that crashes or hangs does not affect the others."""
