"""`tuner report`: from a database to tables, and from those to a page."""
