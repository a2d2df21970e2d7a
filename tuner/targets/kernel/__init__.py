"""`tuner.autotune`: a user's kernel and configs, made into an operation for the same pipeline."""
