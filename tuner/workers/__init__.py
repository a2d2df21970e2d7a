"""The processes in which candidates are compiled and run, so that a bad one costs only itself."""
