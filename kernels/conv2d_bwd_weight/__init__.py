"""A convolution's weight gradient. A split sum leaves fp32 partial sums, which `add_splits` turns into the output."""
