"""The process that owns one device and runs one rank of the model.

`__main__` is its entry point, and `startup` builds the rank. In each step `engine` schedules, `executor` runs
the plan through `model_runner`, `sampler` picks the tokens, and `engine` commits them.
"""
