"""Turns packed codes into weights, inside a kernel."""
