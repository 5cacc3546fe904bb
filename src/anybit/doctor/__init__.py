"""Finds what works on this machine. Only the process that runs `checks` imports torch."""
