"""Searching a problem's instances, and choosing the winner."""
