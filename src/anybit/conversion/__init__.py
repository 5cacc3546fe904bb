"""Other libraries' checkpoints to ours and back, one tensor at a time, without Transformers."""
