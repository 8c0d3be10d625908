"""Who holds each KV page. Integers only: the tensors are in `worker.runner`."""
