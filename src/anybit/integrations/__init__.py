"""All contact with other libraries' internals."""
