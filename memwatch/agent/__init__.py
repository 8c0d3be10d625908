"""The part of the profiler that runs inside a watched process.

It is loaded into programs whose environments lack memwatch's dependencies, so it needs only the
standard library of Python 3.10, and it never imports torch.
"""
