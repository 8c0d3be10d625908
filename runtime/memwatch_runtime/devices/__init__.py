"""The CPU and CUDA behind one interface, which is in `base`."""
