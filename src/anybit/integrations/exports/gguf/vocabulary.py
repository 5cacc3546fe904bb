"""A GGUF file's tokenizer, chat templates, end tokens and defaults for sampling."""

import json
import random
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf.constants import GGUFValueType, TokenType

from anybit.checkpoint.config import read_json
from anybit.conversion.importers.gguf.tokenizer import SPLITTINGS, USUAL_ENDS
from anybit.engine.text.files import TokenizerParts, read_parts
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError
from anybit.integrations.exports.gguf.layout import Value, typed

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Many tokenizers leave these unmarked, and llama.cpp's converter too takes them for controls.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
# llama.cpp's reader of Gemma 4's replies must see these, and it hides control tokens.
_SHOWN_IN_GEMMA4 = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)
# One of each class of characters that a known pattern tells apart.
_PIECES = (
    *("a", "the", "Z", "HTML", "\xe9", "\u0416", "\u01c5", "\u02b0", "\u4e2d", "\u3042", "\uac00"),
    *("\u0301", "\u093e", "1", "23", "4567", "\u0663", "\xbd", "'", "'s", "'LL", "'re", "'D"),
    *(" ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\xa0", ".", "/", "_", "-", "$", "\U0001f999"),
)
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def vocabulary_values(folder: Path, architecture: str, rows: int) -> dict[str, Value]:
    """`rows` are the embedding's. llama.cpp needs a token for each."""
    parts = read_parts([folder])
    if parts.backend is None:
        raise InputError(f"{folder} has no tokenizer, which a GGUF file must hold. Save it there.")
    state = json.loads(parts.backend.to_str())
    model = state["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unknown(f"it is a {model['type']} model of another kind")
    tokens, types = _tokens(state, rows, architecture)
    merges = [" ".join(pair) for pair in model["merges"]] or [""]  # no list can be empty
    own: dict[str, Any] = {"tokens": tokens, "token_type": types, "clean_spaces": False}
    if not model["byte_fallback"]:
        own |= {"model": "gpt2", "pre": _splitting(parts.backend, state), "merges": merges}
    elif (leads := _leads_with_space(parts.backend)) or architecture != "gemma4":
        scores = _scores(tokens, model["merges"])
        own |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": leads}
    else:
        own |= {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    own |= _special_ids(parts, tokens)
    values = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return typed(values | _templates(parts.templates)) | _sampling(folder, rows)


def _unknown(reason: str) -> InputError:
    return InputError(
        f"anybit does not know llama.cpp's name for this tokenizer: {reason}. Make a float GGUF "
        "with llama.cpp's convert_hf_to_gguf.py, and give it to `anybit quantize` with --like."
    )


def _tokens(state: Mapping[str, Any], rows: int, architecture: str) -> tuple[list[str], list[int]]:
    model, added = state["model"], state["added_tokens"]
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [TokenType.UNUSED] * rows
    extra = {each["id"] for each in added}  # Gemma 3's token for images has no row
    for text, index in model["vocab"].items():
        if index < rows:
            is_byte = model["byte_fallback"] and _BYTE.fullmatch(text)
            tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
        elif index not in extra:
            raise InputError(f"The tokenizer has more tokens than the model's {rows:,} embeddings.")
    for each in (each for each in added if each["id"] < rows):
        text, kind = each["content"], TokenType.USER_DEFINED
        is_shown = architecture == "gemma4" and _SHOWN_IN_GEMMA4.fullmatch(text)
        if (each["special"] or _LOOKS_SPECIAL.fullmatch(text)) and not is_shown:
            kind = TokenType.CONTROL
        elif model["byte_fallback"]:  # llama.cpp finds these in the text as it was typed
            text = text.replace(_SPACE, " ")
        tokens[each["id"]], types[each["id"]] = text, kind
    if model["byte_fallback"] and (index := model["vocab"].get(model["unk_token"])) is not None:
        types[index] = TokenType.UNKNOWN
    return tokens, [each.value for each in types]


def _splitting(backend: Any, state: Mapping[str, Any]) -> str:
    """One pattern has many spellings, so they are compared by how they cut a text."""
    draw = random.Random(0)
    text = "".join(["a", *draw.choices(_PIECES, k=4000)])  # where a space put before it shows
    normalized = backend.normalizer.normalize_str if backend.normalizer else str
    if backend.pre_tokenizer is None or any(normalized(each) != each for each in _PIECES):
        raise _unknown("it changes a text before it cuts it, or does not cut it")

    def cut(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)]

    pieces, whole_words = cut(backend.pre_tokenizer), state["model"]["ignore_merges"]
    names = [name for name, each in SPLITTINGS.items() if cut(each.pre_tokenizer()) == pieces]
    if not names:
        raise _unknown(f"it cuts words otherwise than {', '.join(SPLITTINGS)}")
    return min(names, key=lambda name: SPLITTINGS[name].whole_words != whole_words)


def _leads_with_space(backend: Any) -> bool:
    """SentencePiece, as llama.cpp has it, marks the spaces and changes nothing else."""
    text = found = "".join(_PIECES)
    if backend.normalizer:
        found = backend.normalizer.normalize_str(found)
    if backend.pre_tokenizer:
        found = "|".join(piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(found))
    if found.removeprefix(_SPACE) != text.replace(" ", _SPACE):
        raise _unknown("it falls back on bytes, but changes or cuts a text before it merges")
    return found.startswith(_SPACE)


def _scores(tokens: Sequence[str], merges: Sequence[Sequence[str]]) -> list[float]:
    """llama.cpp first merges the pair that makes the token with the best score."""
    ranks: dict[str, int] = {}
    for first, second in merges:
        ranks.setdefault(first + second, len(ranks))
    return [-float(ranks.get(each, len(ranks))) for each in tokens]


def _special_ids(parts: TokenizerParts, tokens: Sequence[str]) -> dict[str, Any]:
    def known(index: int | None) -> int | None:
        return index if index is not None and index < len(tokens) else None

    start = Tokenizer(parts).start_ids
    if len(start) > 1:
        raise _unknown("it starts each text with several tokens")
    if not (ends := [each for each in parts.end_ids if each < len(tokens)]):
        raise InputError("The model names no end token, so llama.cpp would stop at a wrong one.")
    # llama.cpp knows the usual ones by their text, and has a key for two more.
    unusual = [each for each in ends[1:] if tokens[each] not in USUAL_ENDS]
    if lost := [tokens[each] for each in unusual[2:]]:
        warnings.warn(f"llama.cpp will not stop at {', '.join(lost)}.", stacklevel=2)
    ids = {"bos": start[0] if start else known(parts.bos_id), "eos": ends[0]}
    ids |= dict(zip(("eot", "eom"), unusual, strict=False))
    for theirs, ours in (("unknown", "unk_token"), ("padding", "pad_token")):
        if ours in parts.named_tokens:
            ids[theirs] = known(parts.backend.token_to_id(parts.named_tokens[ours]))
    return {f"{name}_token_id": index for name, index in ids.items()} | {
        "add_bos_token": bool(start),
        "eos_token_ids": ends if len(ends) > 1 else None,  # Ollama's key
    }


def _templates(templates: Mapping[str, str]) -> dict[str, Any]:
    key = "tokenizer.chat_template"
    others = {re.sub(r"\W", "_", name, flags=re.ASCII): each for name, each in templates.items()}
    values = {key: others.pop("default", None), f"{key}s": list(others) or None}
    return values | {f"{key}.{name}": each for name, each in others.items()}


def _sampling(folder: Path, rows: int) -> dict[str, Value]:
    path = folder / "generation_config.json"
    stated = read_json(path) if path.is_file() else {}
    values: dict[str, Value] = {
        f"general.sampling.{theirs}": (float(stated[ours]), GGUFValueType.FLOAT32)
        for ours, theirs in _SAMPLING.items()
        if type(stated.get(ours)) in (int, float)
    }
    if type(stated.get("top_k")) is int:
        values["general.sampling.top_k"] = min(stated["top_k"], rows), GGUFValueType.INT32
    if banned := [each for each in stated.get("suppress_tokens") or () if each in range(rows)]:
        values["tokenizer.ggml.suppress_tokens"] = banned, GGUFValueType.INT32
    return values
