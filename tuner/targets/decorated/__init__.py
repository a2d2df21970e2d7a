"""What the two things under `tuner.autotune`, a kernel and a function, have in common."""
