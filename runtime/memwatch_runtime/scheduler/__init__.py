"""Decides what each step computes and who holds each KV page. It handles integers, never tensors.

Start at `Scheduler` in `scheduler.py`. `worker.engine` calls it once a step.
"""
