"""The built-in operations, one module each, written against the public interface of `tuner`."""
