"""A decorated Python function as a target, and as the object that users call."""
