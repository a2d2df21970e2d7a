"""Device functions that users' own kernels can call."""

from tuner.kernels.index_maps import merged_offset
from tuner.kernels.lanes import inter_row_exchange

__all__ = ["inter_row_exchange", "merged_offset"]
