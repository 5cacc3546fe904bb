"""The GPU backend: one source in Triton, for CUDA, ROCm and XPU."""
