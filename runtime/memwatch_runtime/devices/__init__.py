"""The CPU and CUDA devices. Both implement `base.Device`, and `select.open_device` chooses one."""
