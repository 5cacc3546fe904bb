"""Chooses each weight's format, for a budget on the whole file."""
