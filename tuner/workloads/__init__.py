"""Files of problems: reading them, and preparing a process for their calls."""
