"""Finding, reading and writing model folders, without Transformers."""
