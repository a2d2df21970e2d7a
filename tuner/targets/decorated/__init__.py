"""The code that kernels and functions under `tuner.autotune` share."""
