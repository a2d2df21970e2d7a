"""Searches a problem's instances, and chooses the winner."""
