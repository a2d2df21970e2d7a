"""Kernels that are launched with no list of configs, as `kernel[grid](..., num_warps=4)`."""
