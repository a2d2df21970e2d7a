"""What can be tuned, each adapted to the pipeline: operations, and kernels under `tuner.autotune`."""
