"""Recipes that tune other projects' kernels, using only the tuner's public interface."""
