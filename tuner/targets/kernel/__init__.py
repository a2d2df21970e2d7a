"""`tuner.autotune`: a user's kernel and its configs as a target, and as the object that users launch."""
