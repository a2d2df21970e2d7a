"""The benchmarks' clock for whole calls. It defines no kernel and does not import tuner."""

import time

import torch


def seconds_of(call):
    """Return the seconds until a call and its work on the GPU have ended."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start
