"""The eager route: the engine's core steps Transformers' own module, for models with no graph."""

from anybit.integrations.transformers.eager.padded import sample_batch

__all__ = ["sample_batch"]
