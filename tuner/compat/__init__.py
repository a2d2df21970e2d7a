"""Reads what earlier releases stored in another form than today's. Only the code that loads rows imports it."""
