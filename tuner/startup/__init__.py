"""The folder that `tuner run`, `profile` and `optimize` put on a program's `PYTHONPATH`."""
