"""Choose which configs to try and when to stop. Nothing here knows of kernels or GPUs, so replay can run it too."""
