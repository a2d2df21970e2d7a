"""Verifying and timing candidates. This runs in the timing worker, never in the caller."""
