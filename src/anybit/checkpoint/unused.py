"""Names the tensors that a checkpoint holds and its config does not call for."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from anybit.checkpoint.config import read_json
from anybit.formats.spec import PART_NAMES

# Buffers that older libraries saved and every reader computes, and layers that only draft tokens.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|attn\.causal_mask)$|(^|\.)mtp\."
)
_PART_OF_A_WEIGHT = re.compile(rf"(?<=weight)_(spec|{'|'.join(PART_NAMES)})$")
_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")


def report_unused(folder: Path, keys: Iterable[str]) -> None:
    """`keys` are those that the reader left. It warns, since Transformers runs such a folder."""
    names = {_PART_OF_A_WEIGHT.sub("", key) for key in keys if not _HARMLESS.search(key)}
    if not names:
        return
    config = read_json(folder / "config.json")
    if config.get("tie_word_embeddings", True):
        names.discard("lm_head.weight")
    if config.get("num_nextn_predict_layers") and type(n := config.get("num_hidden_layers")) is int:
        names = {name for name in names if not (at := _LAYER.search(name)) or int(at[1]) < n}
    if names:
        listed = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
        warnings.warn(
            f"The config.json of {folder} does not call for {len(names)} of its tensors, which "
            f"are left out: {listed}. If the model needs them, use the config saved with them.",
            stacklevel=2,
        )
