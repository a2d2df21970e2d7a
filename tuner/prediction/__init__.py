"""What the trials of some problems say of another. It knows no operation, and only `fitting` needs more than numpy."""
