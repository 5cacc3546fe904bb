"""The grids of other runtimes' files: GGUF's, MLX's and compressed-tensors'."""
