"""From what a user calls a model to files on this machine: the Hub, and the cache."""
