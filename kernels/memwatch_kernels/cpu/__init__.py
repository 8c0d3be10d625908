"""Our CPU kernels: C, vectorised and threaded, reading 16-bit storage and computing in float32."""
