"""`reduce`: the operation and its torch operator."""
