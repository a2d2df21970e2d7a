"""Reading workload files, and warming a process up for the calls that they list."""
