"""Turning a plan into launches on real hardware."""
