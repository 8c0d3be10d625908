"""The front end's routes."""
