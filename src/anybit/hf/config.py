from anybit.integrations.transformers.config import QuantConfig

__all__ = ["QuantConfig"]
