"""A chat's turn: its prompt with tools, the grammar that holds it, and the reading of the reply."""
