"""Tunings of other projects' kernels. They use the public interface alone."""
