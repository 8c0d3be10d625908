"""Probes read raw figures from the kernel, the allocators, the GPU driver and the interpreter.

Each module covers one source. A probe that cannot take a reading raises `UnreadableError`. To put a new
probe's figure into the ledger, read it in the device's meter in `memwatch.agent.meters`.
"""
