"""Rounding a matrix onto a grid, with error feedback."""
