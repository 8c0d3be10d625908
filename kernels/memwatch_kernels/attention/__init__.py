"""Paged attention. `base` has the contract; each other file is one back end."""
