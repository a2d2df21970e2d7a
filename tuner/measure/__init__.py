"""Verifying and timing candidates. This runs in the timing worker, unless a call cannot be sent to one."""
