"""Decoders over shared layers, and the loading of their weights."""
