"""Reads users' files of text and of training examples."""
