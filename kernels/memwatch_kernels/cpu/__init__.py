"""The CPU kernels, in vectorised and threaded C. They read 16-bit storage and compute in float32."""
