"""Adapts what can be tuned to the pipeline: operations, and kernels and functions under `tuner.autotune`."""
