"""Renders recordings and results for people and programs, with one module for each view or format.

Nothing here imports torch.
"""
