"""What the stored trials say for the code as it is now: a problem's winners, and a ranking for one that has none."""
