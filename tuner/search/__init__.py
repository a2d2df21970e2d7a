"""Which configs to try, and when to stop. It knows nothing of kernels or GPUs, so tuning and replay both run it."""
