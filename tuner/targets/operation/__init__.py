"""An operation as a target, and as the function that users call."""
