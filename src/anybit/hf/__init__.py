"""The names that stored pickles of whole models hold. No code may import them from here."""
