"""Triton and Gluon device code. Nothing here imports the rest of the project."""
