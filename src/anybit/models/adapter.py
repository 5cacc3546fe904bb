"""Moved to `checkpoint.adapter`."""

from anybit.checkpoint.adapter import KNOWN_SETTINGS as KNOWN_SETTINGS
