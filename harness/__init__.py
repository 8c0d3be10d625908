"""Starts servers and puts load on them. The tests and the benchmarks share it, and it is not installed."""
