"""Which tokens of which requests each step computes, and where their cache lies."""
