"""Writes a merged model, with the tokenizer and the chat template of its tuning."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anybit.checkpoint.config import read_json
from anybit.checkpoint.shards import write_json
from anybit.checkpoint.side_files import TOKENIZER_FILES, copy_side_files, has_tokenizer
from anybit.engine.text.tokenizer import Tokenizer


def save(model: Any, folder: Path, source: Path, adapter: Path) -> None:
    """The adapter's tokenizer, template and processor replace those of the model's `source`."""
    model.save_pretrained(folder)
    copy_side_files(adapter, folder)
    if not has_tokenizer(adapter):
        _remove(folder, TOKENIZER_FILES)
    brought = set(folder.rglob("*"))
    copy_side_files(source, folder)
    if has_tokenizer(adapter):
        _remove(folder, TOKENIZER_FILES, brought)
    if not any(path for name in TOKENIZER_FILES for path in adapter.glob(name)):
        return
    tokenizer = Tokenizer(source, adapter)
    if tokenizer.chat_templates != Tokenizer(folder).chat_templates:
        shutil.rmtree(others := folder / "additional_chat_templates", ignore_errors=True)
        for name, template in tokenizer.chat_templates.items():
            is_default = name == "default"
            path = folder / "chat_template.jinja" if is_default else others / f"{name}.jinja"
            if path.parent in (folder, others):
                path.parent.mkdir(exist_ok=True)
                path.write_text(template, "utf-8")
    _stop_at(tokenizer.eos_id, folder / "generation_config.json")


def _remove(folder: Path, patterns: Sequence[str], spared: set[Path] | None = None) -> None:
    for path in {path for each in patterns for path in folder.glob(each)} - (spared or set()):
        path.unlink()


def _stop_at(token: int | None, path: Path) -> None:
    """Transformers stops only at what this file lists, and a tuning may end its turns anew."""
    if token is None or not path.is_file():
        return
    settings = read_json(path)
    listed = settings.get("eos_token_id")
    listed = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if token not in listed:
        write_json(path, settings | {"eos_token_id": [token, *listed]})
