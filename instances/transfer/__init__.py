"""`transfer`: the operation and its torch operators."""
