"""The only package that touches Triton's private interfaces, which are the same from Triton 3.6 to 3.9."""
