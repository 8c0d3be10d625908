"""Paged attention. `base` has the interface, and each other module is a back end, as is `cpu.attention`."""
