"""Finds why a program ran out of memory, from its log, a PyTorch snapshot or a recorded run.

`inputs.explain` is the entry point. A log goes through `excerpts`, `messages` and `logs`, in that order.
"""
