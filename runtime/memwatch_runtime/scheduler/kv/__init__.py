"""Tracks who holds each KV page. The pages' tensors are in `worker.model_runner`."""
