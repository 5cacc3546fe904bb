"""Which device this is, and one interface to it."""

from anybit.accelerator.choice import get_accelerator
from anybit.accelerator.devices import Accelerator, Memory

__all__ = ["Accelerator", "Memory", "get_accelerator"]
