"""Chooses the config for a call of any target: the launch cache, winner lookup, the miss policy and recording."""
