"""The pipeline's data types: targets, cases, spaces, plans, devices and fingerprints. None launches a kernel."""
