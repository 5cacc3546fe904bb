"""Training a LoRA adapter on a quantized model, and merging one into it."""
