"""The built-in operations, a module or a package each, written against the public interface of `tuner`."""
