"""What release 0.1 stored in another form than today's: its hashes of code, in fingerprints, keys and names."""
