"""A convolution's weight gradient. Every family leaves fp32 partial sums, which `add_splits` turns into the output."""
