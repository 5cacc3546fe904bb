"""Kernels and the engine's program in plain torch: the reference, for any device."""
