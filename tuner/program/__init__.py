"""Runs any program, records its launches, and tunes them after it has ended."""
