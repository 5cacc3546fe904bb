"""Reads a LoRA adapter, in the folder that PEFT saves."""

import filecmp
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from anybit.checkpoint.config import read_json
from anybit.checkpoint.tensors import TensorFiles
from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.formats.state import part_key

SETTINGS_FILE = "adapter_config.json"
TENSORS_FILE = "adapter_model.safetensors"

_APPLIED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("ensure_weight_tying", "peft_type", "task_type", "init_lora_weights"),
}
# These matter only to training, or only choose layers, which the tensors' names show.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
}
# Any other must be off. One of them would make PEFT import a module that the file names.
KNOWN_SETTINGS = frozenset(_APPLIED | _IGNORED)
# The others, such as PiSSA, OLoRA and LoftQ, rewrite the base model.
_PLAIN_STARTS = ("true", "gaussian", "eva", "orthogonal", "nora", "mica")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_CHAT_FILES = (
    "chat_template.jinja",
    "additional_chat_templates",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_MOST_NEW_TOKENS = 2**17  # or as many as the model has
# A tensor with an entry for each token. The group is there if the tokens are its columns.
_BY_TOKEN = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|embed_in|embed_out|lm_head)\."
    r"(?:(?:\w+\.){0,2}(?<!lora_A\.)(?<!vector\.)weight|(lora_embedding_A))$"
)


def holds_adapter(folder: Path) -> bool:
    return os.path.isfile(folder / SETTINGS_FILE)


def has_terms(files: TensorFiles) -> bool:
    """Whether merging left an adapter beside any matrix's codes, as a low-rank term."""
    return any(key.endswith(part_key("weight", "up")) for key in files)


class Adapter:
    """Making one checks the settings and the tensors' header, and reads no tensor."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = folder = Path(os.path.expanduser(path))
        if not holds_adapter(folder):
            raise CheckpointError(
                f"{os.fspath(path)} has no {SETTINGS_FILE}. Name a folder that `anybit finetune` "
                "or PEFT saved; for one on the Hub, `hf download` gives its folder."
            )
        self.settings = read_json(folder / SETTINGS_FILE)
        self._check_settings()
        # Of `trainable_token_indices`, by layer. The input embedding may go by "".
        self.token_indices = self._read_token_indices()
        if not (folder / TENSORS_FILE).exists():
            raise CheckpointError(
                f"{folder} has no {TENSORS_FILE}. anybit never unpickles: save the adapter again, "
                "with safe_serialization=True."
            )
        self.tensors = TensorFiles([folder / TENSORS_FILE])
        if not self.tensors:
            raise self.invalid("holds no tensors")

    @property
    def base(self) -> str | None:
        """The Hub name or path of the model that it was trained on, as it was typed then."""
        return self._text("base_model_name_or_path")

    @property
    def revision(self) -> str | None:
        """The base model's."""
        return self._text("revision")

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @property
    def has_chat_settings(self) -> bool:
        """A template, or a file that may hold one or name an end token."""
        return any((self.folder / name).exists() for name in _CHAT_FILES)

    def vocabulary(self, model: Path, rows: int) -> int:
        """How many tokens the model in that folder had in training, where it has `rows` itself.

        PEFT does not record `resize_token_embeddings`, and does not always save its new rows.
        """
        sizes = set()
        for key in self.tensors:
            found = _BY_TOKEN.search(key)
            if found and len(shape := self.tensors.shape(key)) >= 2:
                sizes.add(shape[1 if found[1] else 0])
        if len(sizes) > 1:
            raise self.invalid(f"has layers for {min(sizes):,} and for {max(sizes):,} tokens")
        size = sizes.pop() if sizes else max(rows, self._end_of_new_tokens(model, rows))
        if not 0 < size <= (most := rows + max(rows, _MOST_NEW_TOKENS)):
            raise self.invalid(f"has {size:,} tokens, where this model may have 1 to {most:,}")
        return size

    def is_copy_of(self, folder: Path) -> bool:
        """Of the adapter in that folder."""
        names = SETTINGS_FILE, TENSORS_FILE
        return len(filecmp.cmpfiles(self.folder, folder, names, shallow=False)[0]) == len(names)

    def floats(self, key: str) -> Tensor:
        """In the dtype that it is stored in."""
        stored = self.tensors[key]
        if not stored.is_floating_point() or not stored.isfinite().all():
            raise self.invalid(f"holds values in {key!r} that are no finite floats")
        return stored

    def invalid(self, problem: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self.folder} {problem}. Copy or train it again.")

    def _end_of_new_tokens(self, model: Path, rows: int) -> int:
        ends = [index + 1 for each in self.token_indices.values() for index in each]
        added = _end_of_added_tokens(self.folder)
        # Some tokenizers have always had tokens that their model lacks.
        if added > rows and added > _end_of_added_tokens(model):
            ends.append(added)
        return max(ends, default=0)

    def _check_settings(self) -> None:
        settings = self.settings
        if (kind := settings.get("peft_type")) != "LORA":
            raise UnsupportedModelError(
                f"The adapter {self.folder} has peft_type = {kind!r}, and anybit reads only "
                "'LORA', which includes DoRA. Merge it with PEFT."
            )
        for key, value in settings.items():
            if value and key not in KNOWN_SETTINGS:
                raise UnsupportedModelError(
                    f"The adapter {self.folder} sets {key}, which anybit does not support. Merge "
                    "it with PEFT."
                )
        if (start := settings.get("init_lora_weights")) and str(start).lower() not in _PLAIN_STARTS:
            raise UnsupportedModelError(
                f"The adapter {self.folder} has init_lora_weights = {start!r}, which changed its "
                "base model. Save it as plain LoRA, with PEFT's "
                "path_initial_model_for_weight_conversion."
            )
        for key in ("modules_to_save", "target_parameters"):
            names = settings.get(key) or []
            if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
                raise self.invalid(f"has a {key} that is no list of names")

    def _read_token_indices(self) -> dict[str, list[int]]:
        given = self.settings.get("trainable_token_indices") or {}
        layers: dict[str, Any] = given if isinstance(given, dict) else {"": given}
        for indices in layers.values():
            if not isinstance(indices, list) or not all(
                type(each) is int and each >= 0 for each in indices
            ):
                raise self.invalid("has trainable_token_indices that are no token ids")
        return layers

    def _text(self, key: str) -> str | None:
        value = self.settings.get(key)
        return value if value and isinstance(value, str) else None


def _end_of_added_tokens(folder: Path) -> int:
    path = folder / "tokenizer.json"
    added = read_json(path).get("added_tokens") if path.is_file() else None
    ids = (
        [each.get("id") for each in added if isinstance(each, dict)] if type(added) is list else []
    )
    return max((each + 1 for each in ids if type(each) is int), default=0)
