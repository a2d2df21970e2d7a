"""Device functions that users' own kernels can call."""

from tuner.kernels.index_maps import merged_offset

__all__ = ["merged_offset"]
