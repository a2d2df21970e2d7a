"""What the pipeline passes around: targets, cases, spaces, plans, devices and fingerprints. Nothing here launches."""
