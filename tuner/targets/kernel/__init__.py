"""A decorated `@triton.jit` kernel as a target, and as the object that users launch."""
