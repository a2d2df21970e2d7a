"""Readers for the formats that earlier releases stored. Only the code that loads rows imports this package."""
