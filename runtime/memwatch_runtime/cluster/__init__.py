"""Starts, inspects and stops the workers, on one machine or several."""
