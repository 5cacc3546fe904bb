"""Quantizes a model for another runtime, on that runtime's own grids."""
