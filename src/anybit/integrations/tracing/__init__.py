"""Turns Transformers' module into a trace, which the engine runs as a graph."""
