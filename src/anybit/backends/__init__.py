"""What computes on each device. Importing this package imports no torch.

`Backend` and `conformance.check` are public, for plug-ins; docs/backends.md describes them.
"""

from anybit.backends.registry import Backend

__all__ = ["Backend"]
