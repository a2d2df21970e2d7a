"""Tuning a workload on a Ray cluster."""
