"""The files that a model needs besides its weights.

They are listed by name, since a model's folder often holds keys, logs and training data too.
"""

import os
import re
import shutil
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

from anybit.checkpoint.adapter import SETTINGS_FILE, TENSORS_FILE, Adapter, holds_adapter
from anybit.checkpoint.config import read_json_list
from anybit.checkpoint.text import without_bom
from anybit.errors import CheckpointError

CARD = "README.md"
_MODULES = "modules.json"
# All that Transformers' tokenizers read a vocabulary from.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model"),
    *("vocab.json", "vocab.txt", "spiece.model", "spm.model", "spm_char.model", "source.spm"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "prophetnet.tokenizer"),
    *("vocab-src.json", "byte_maps.json"),
)
TOKENIZER_FILES = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("tokenizer.model.v[0-9]", "tokenizer.[0-9]*.json", "target.spm", "target_vocab.json"),
    *("vocab-tgt.json", "bpe.codes", "entity_vocab.json", "normalizer.json", "emoji.json"),
    *("word_shape.json", "word_pronunciation.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*.jinja",
)
_PROCESSOR = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    "audio_tokenizer_config.json",
)
_SENTENCE_TRANSFORMERS = (
    *(_MODULES, "config_sentence_transformers.json", "sentence_*_config.json"),
    "router_config.json",
)
_LOADED = ("config.json", "generation_config.json", *TOKENIZER_FILES, *_PROCESSOR)
# A processor keeps each tokenizer after its first in a folder, as in `qformer_tokenizer`.
_IN_TOKENIZER_FOLDERS = tuple(f"*_tokenizer/{name}" for name in TOKENIZER_FILES)
USUAL_PATTERNS = (*_LOADED, *_SENTENCE_TRANSFORMERS, *_IN_TOKENIZER_FOLDERS)
# The first is not unpickled here, and older sentence-transformers wrote nothing else.
_MODULE_WEIGHTS = ("pytorch_model.bin", "model.safetensors")
_LICENCE = re.compile(
    r"((model_)?licen[cs]e|copying|notice|use_policy)(\.(txt|md|rst))?"
    r"|(?-i:LICEN[CS]E)[-_.](?!.*(key|token|secret|json|lic$|dat$))[\w.-]+",
    re.IGNORECASE,
)
# Globs that cover the card and the licence.
DOCUMENT_PATTERNS = (
    *(CARD, "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "MODEL_LICEN[CS]E*", "COPYING*", "USE_POLICY*"),
    "N[Oo][Tt][Ii][Cc][Ee]*",
)
_TEXT_SUFFIXES = (".json", ".txt", ".jinja")


def side_file_patterns(folder: Path) -> list[str]:
    """Globs for all that loading reads. What the folder has, such as `modules.json`, adds more."""
    patterns = list(USUAL_PATTERNS)
    if os.path.isfile(folder / "sentencepiece.bpe.model"):
        patterns.append("dict.txt")  # BARTpho's, and too common a name to take from any other
    inside = (*_LOADED, *_SENTENCE_TRANSFORMERS, *_MODULE_WEIGHTS)
    return patterns + [f"{module}/{name}" for module in _modules(folder) or () for name in inside]


def side_files(folder: Path) -> list[Path]:
    """Those that the model, its tokenizer and its processor are loaded from."""
    patterns = side_file_patterns(folder)
    # One listing serves most patterns, where a glob for each would slow a warm start.
    names = os.listdir(folder)
    plain = {each for each in patterns if "/" not in each}
    globs = [each for each in plain if "*" in each or "[" in each]
    found = {
        folder / name
        for name in names
        if name in plain or any(fnmatchcase(name, each) for each in globs)
    }
    if any(os.path.isdir(folder / name) for name in names):
        found |= {path for each in patterns if "/" in each for path in folder.glob(each)}
    if _MODULES in names and _modules(folder) is None:
        found.remove(folder / _MODULES)  # some other program's
    pickles = {
        path.with_name(_MODULE_WEIGHTS[0]) for path in found if path.suffix == ".safetensors"
    }
    return sorted(filter(os.path.isfile, found - pickles))


def licence_files(folder: Path) -> list[Path]:
    paths = (folder / name for name in os.listdir(folder) if _LICENCE.fullmatch(name))
    return sorted(filter(os.path.isfile, paths))


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in VOCABULARIES)


def lists_modules(folder: Path) -> bool:
    """Whether its `modules.json` is sentence-transformers', and not some other program's."""
    return _modules(folder) is not None and any(
        "type" in each for each in read_json_list(folder / _MODULES)
    )


def copy_side_files(source: Path, target: Path) -> None:
    """Those that the target lacks, and the licence. `write_card` brings the card."""
    if os.path.isfile(source / _MODULES) and _modules(source) is None:
        warnings.warn(
            f"{source / _MODULES} is no JSON list of sentence-transformers' modules, so it and "
            "their folders are left out. If the model needs them, repair it.",
            stacklevel=2,
        )
    for path in side_files(source) + licence_files(source):
        copy = target / path.relative_to(source)
        if copy.exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in _TEXT_SUFFIXES:  # Transformers cannot read past a byte order mark
            text = without_bom(path.read_bytes().decode(errors="surrogateescape"))
            copy.write_bytes(text.encode(errors="surrogateescape"))
        else:
            shutil.copyfile(path, copy)


def copy_adapter(source: Path, target: Path) -> None:
    """The one that lies beside a model's weights, if any, and that every load applies."""
    if holds_adapter(source):
        Adapter(source)
        for name in (SETTINGS_FILE, TENSORS_FILE):
            shutil.copyfile(source / name, target / name)


def _modules(folder: Path) -> list[str] | None:
    """The folders of sentence-transformers' modules, such as `1_Pooling`, if it lists any."""
    if not os.path.isfile(folder / _MODULES):
        return None
    try:
        paths = [each["path"] for each in read_json_list(folder / _MODULES)]
    except (CheckpointError, KeyError, TypeError):
        return None
    return [each for each in paths if isinstance(each, str) and re.fullmatch(r"\w[\w.-]*", each)]
