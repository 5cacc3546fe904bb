"""The model card of an output: what it is and how to load it, above its source's own card."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anybit.checkpoint.adapter import SETTINGS_FILE, holds_adapter
from anybit.checkpoint.config import read_json, stated_quantization
from anybit.checkpoint.side_files import CARD
from anybit.checkpoint.text import read_utf8

_START, _END = "<!-- anybit", "<!-- /anybit -->"
_OWN_SOURCE = re.compile(rf"^{_START} (\S+@[0-9a-f]{{40}}) -->$", re.MULTILINE)
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# A key of the front matter, with the lines of its value.
_BASE_KEYS = re.compile(r"^base_model(_relation)?[ \t]*:.*\n([ \t-].*\n)*", re.MULTILINE)
_LICENCE = re.compile(r"^license[ \t]*:[ \t\"']*([\w.+-]+)", re.MULTILINE)
_SNAPSHOT = re.compile(r"(?:^|/)models--([^/]+)/snapshots/([0-9a-f]{40})(?:/|$)")


def hub_source(path: Path) -> str | None:
    """`owner/name@commit` of the Hub model that this is, or that anybit made it from."""
    if found := _SNAPSHOT.search(Path(os.path.abspath(path)).as_posix()):
        return f"{found[1].replace('--', '/')}@{found[2]}"
    found = _OWN_SOURCE.search(_read_card(path))
    return found[1] if found else None


def stated_licence(folder: Path) -> str | None:
    """Its name in the card's front matter."""
    found = _LICENCE.search(_parts(_read_card(folder))[0])
    return found[1] if found else None


def is_model_card(folder: Path) -> bool:
    """Whether the folder's README is one, and not somebody's notes."""
    text = _read_card(folder)
    return _END in text or bool(_FRONT_MATTER.match(text))


def write_card(folder: Path, source: Path, is_tuned: bool = False) -> None:
    """`source` is the folder or file that this one was made from; its path stays private."""
    origin = hub_source(source)
    name = origin and origin.partition("@")[0]
    is_adapter = holds_adapter(folder) and not (folder / "config.json").exists()
    is_public = origin or is_model_card(source)  # a plain README may be somebody's notes
    front, body = _parts(_read_card(source) if is_public else "")
    if is_adapter:  # which holds none of its base's weights
        front, body, relation = "library_name: peft\n", "", "adapter"
        title, usage = "A LoRA adapter", _ADAPTER_USAGE
    else:
        entry = stated_quantization(folder)
        relation = "finetune" if is_tuned else "quantized" if entry else ""
        title, usage = _description(folder, entry)
        title += ", with an adapter merged in" * is_tuned
    if name:
        front = _BASE_KEYS.sub("", front) + f'base_model: "{name}"\n'
        front += f"base_model_relation: {relation}\n" * bool(relation)
    made = f"Made with anybit from [{name}](https://huggingface.co/{name})." if name else ""
    sections = [
        f"---\n{front}---" if front else "",
        f"{_START} {origin} -->" if origin and not is_tuned else f"{_START} -->",
        f"# {title}",
        f"{made or 'Made with anybit.'} `MODEL` is this folder, or its name on the Hub.",
        usage,
        "The card of the original model follows." if body else "",
        _END,
        body,
    ]
    text = "\n\n".join(filter(None, sections)) + "\n"
    (folder / CARD).write_text(text, "utf-8", "surrogateescape")


_RUN = '```sh\nanybit run MODEL "Hello"\n```'
_MLX_USAGE = '```sh\nmlx_lm.generate --model MODEL --prompt "Hello"\n```'
_ADAPTER_USAGE = f"{_RUN}\n\nPEFT loads it too, on the base model that `{SETTINGS_FILE}` names."


def _description(folder: Path, entry: Mapping[str, Any] | None) -> tuple[str, str]:
    if entry and entry["quant_method"] == "mlx":
        return "A model quantized for MLX", _MLX_USAGE
    config = read_json(folder / "config.json")
    kinds = config.get("architectures")
    kind = str(kinds[0]) if isinstance(kinds, list) and kinds else ""
    kind = kind if kind.isidentifier() else "AutoModel"
    lines = [f"from transformers import {kind}", "", f"model = {kind}.from_pretrained(MODEL)"]
    if (folder / "modules.json").exists():
        kind = "SentenceTransformer"
        lines = [f"from sentence_transformers import {kind}", "", f"model = {kind}(MODEL)"]
    is_ours = entry is not None and entry["quant_method"] == "anybit"
    lines[:0] = ["import anybit  # lets Transformers read the format"] * is_ours
    usage = "```python\n" + "\n".join(lines) + "\n```"
    if entry is None:
        return "A float model", usage
    if not is_ours:
        return f"A model in the {entry['quant_method']} format", usage
    if method := entry.get("converted_from"):
        title = f"A model converted from {method}"
    elif entry.get("bits") or entry.get("size"):
        title = "A model quantized to a mix of formats"
    else:
        title = f"A model quantized to {entry.get('format', 'any4')}"
    writes_text = kind.endswith(("ForCausalLM", "LMHeadModel"))
    return title, f"{_RUN}\n\n{usage}" if writes_text else usage


def _parts(card: str) -> tuple[str, str]:
    """The front matter and the rest, less what an earlier `write_card` added."""
    found = _FRONT_MATTER.match(card)
    front, body = (found[1], card[found.end() :].strip()) if found else ("", card.strip())
    if body.startswith(_START) and _END in body:
        body = body.partition(_END)[2].strip()
    return front, body


def _read_card(folder: Path) -> str:
    path = folder / CARD
    return read_utf8(path, "surrogateescape").lstrip() if os.path.isfile(path) else ""
