"""Merging an adapter into a model, and measuring what is kept of the tuning."""
