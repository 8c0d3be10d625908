"""The process that owns a device. `python -m memwatch_runtime.worker` is its entry point."""
