"""Silences Transformers' logs and bars. Imported only if a command comes to need Transformers."""

from transformers.utils import logging

logging.set_verbosity_error()
logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
