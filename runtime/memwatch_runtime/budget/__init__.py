"""Chooses each process's memory budget, and divides it among its uses.

`memwatch serve` measures what the model needs, and `memwatch plan` estimates it.
"""
