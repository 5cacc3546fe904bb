"""Which models are served, which are in memory, and whose turn it is."""
