"""`tuner report`: read a database into tables, and render them as a page."""
