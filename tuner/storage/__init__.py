"""The database of trials and winners."""
