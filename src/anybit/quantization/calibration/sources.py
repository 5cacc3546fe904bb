"""Works out what a user's `calibration` is, and checks it before any long work starts."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anybit.data.columns import Columns, DataFile
from anybit.data.examples import Example, as_examples, is_example
from anybit.data.files import read_examples
from anybit.errors import InputError, check_unicode
from anybit.quantization.calibration import windows

Calibration = str | os.PathLike[str] | Iterable[Any] | None

# For each effort, the fewest tokens of a user's text that will do, and the most that are used.
TOKENS = {
    "fast": (16, 16_384),
    "balanced": (1_024, 16_384),
    "best": (16_384, 204_800),
}
MAX_BATCHES = 1_024
_TOKENS_FOR_A_COLUMN = 2.5
_MEASURED_WORK = 2**41  # tokens times weights, up to which all tokens run backward
_LONGEST_PATH = 1024
_MAX_EXAMPLES = 2**18
_LEAST_BATCHES_TO_DISTIL = 4
# One word with a slash or a suffix, or any one line that ends as a text file's name does.
_FILE_NAME = re.compile(
    r"\S*[/\\]\S*|\S+\.\w{1,8}|.+\.(txt|md|jsonl|ndjson|json|csv|tsv|parquet|gz)", re.IGNORECASE
)
_DATASET_NAME = re.compile(r"wikitext\S*|c4(-new)?|ptb(-new)?|pileval")  # as other quantizers take


class Prompt(str):
    """Never taken for a file's name."""


@dataclass(frozen=True)
class Source:
    """Batches to run, and prompts for the model to continue. Either may be empty."""

    batches: list[Any] = field(default_factory=list)
    prompts: list[list[int]] = field(default_factory=list)
    statistics_batches: int = MAX_BATCHES  # how many of the batches the statistics need
    is_given: bool = True
    is_text: bool = False


def statistics_tokens(model: nn.Module, effort: str) -> int:
    """How many the Hessians see. Error feedback overfits with few for each column."""
    least = TOKENS["balanced"][1]
    if effort == "fast":
        return TOKENS[effort][1]
    widest = max(
        (each.in_features for each in model.modules() if isinstance(each, nn.Linear)), default=0
    )
    tokens = min(max(least, round(_TOKENS_FOR_A_COLUMN * widest)), 4 * least)
    return max(tokens, min(3 * least, TOKENS["best"][1] // 3)) if effort == "best" else tokens


def measured_windows(model: nn.Module, count: int, effort: str) -> int:
    """How many of them also run backward, which makes them several times as dear."""
    if any("experts" in name.split(".") for name, _ in model.named_modules()):
        return count  # each expert sees few tokens as it is
    weights = sum(each.numel() for each in model.parameters())
    least = -(-count // (2 if effort == "best" else 5))
    return min(count, max(least, _MEASURED_WORK // weights // windows.window_size(model)))


def writes_text(model: nn.Module) -> bool:
    can_generate = getattr(model, "can_generate", None)
    return (
        windows.reads_text(model)
        and callable(can_generate)
        and bool(can_generate())
        and not getattr(model.config, "is_encoder_decoder", False)
    )


def read_source(model: nn.Module, tokenizer: Any, calibration: Calibration, effort: str) -> Source:
    if calibration is None:
        return _builtin(model, tokenizer, effort)
    if isinstance(calibration, os.PathLike) or _names_a_file(calibration):
        path = Path(os.path.expanduser(calibration))  # type: ignore[arg-type]
        file = DataFile(path, calibration.columns) if isinstance(calibration, DataFile) else path
        return _from_examples(model, tokenizer, read_examples(file), str(path), effort)
    if isinstance(calibration, str):
        check_unicode(calibration)
        return _from_prompt(model, tokenizer, Example(calibration, "calibration"), effort)
    if isinstance(calibration, Tensor | Mapping | bytes) or not isinstance(calibration, Iterable):
        raise InputError(
            "calibration must be a prompt, a file, or a list of texts, of chats or of the model's "
            "inputs. Put a single batch in a list."
        )
    rest = iter(calibration)
    items = list(islice(rest, MAX_BATCHES))
    if not items:
        raise InputError("calibration is empty. Give it a text or a batch, or leave it out.")
    if is_example(items) or is_example(items[0]):
        items = [items] if is_example(items) else [*items, *islice(rest, _MAX_EXAMPLES)]
        rows = [(f"calibration[{at}]", each) for at, each in enumerate(items)]
        examples = as_examples(rows, "calibration", Columns())
        return _from_examples(model, tokenizer, examples, "calibration", effort)
    return _from_batches(items, effort)


def _names_a_file(calibration: object) -> bool:
    return (
        isinstance(calibration, str)
        and not isinstance(calibration, Prompt)
        and len(calibration) < _LONGEST_PATH
        and bool(_FILE_NAME.fullmatch(calibration) or os.path.isfile(calibration))
    )


def _builtin(model: nn.Module, tokenizer: Any, effort: str) -> Source:
    has_text = tokenizer is not None and windows.reads_text(model)
    if has_text and effort != "fast" and writes_text(model):
        return _passages_and_prompts(model, tokenizer, effort)
    lack = "has no tokenizer" if writes_text(model) else "cannot write its own calibration text"
    if effort == "best":
        raise InputError(f"This model {lack}, so effort 'best' needs `calibration`. Give some.")
    if effort == "balanced":
        outcome = "sees only 1,000 built-in tokens" if has_text else "is unweighted"
        warnings.warn(
            f"This model {lack}, so the fit {outcome}, and is less accurate. Give `calibration`.",
            stacklevel=4,
        )
    if not has_text:
        return Source(is_given=False)
    cut = windows.text_windows(model, tokenizer, windows.builtin_texts(tokenizer))
    return Source(windows.as_batches(model, cut), is_given=False)


def _passages_and_prompts(model: nn.Module, tokenizer: Any, effort: str) -> Source:
    """Written text is cheaper than the model's own, and has more of what surprises the model. Its
    own is closer to its chats, and makes up about a third."""
    prompts = [windows.encode(tokenizer, each) for each in windows.builtin_prompts(tokenizer)]
    prompts = [each[-windows.prompt_size(model) :] for each in prompts if each]
    tokens, at_once = statistics_tokens(model, effort), TOKENS["balanced"][1] // 2
    written = max(at_once * 3 // 2, tokens - at_once * max(1, round(tokens / 3 / at_once)))
    most = TOKENS[effort][1] if effort == "best" else written
    batches = windows.as_batches(model, windows.builtin_windows(model, tokenizer, most))
    return Source(batches, prompts, -(-written // windows.window_size(model)), is_given=False)


def _from_prompt(model: nn.Module, tokenizer: Any, prompt: Example, effort: str) -> Source:
    _check_reads_text(model, tokenizer)
    words = str(prompt.content)
    if not words.strip():
        raise InputError("calibration is empty. Give it a text or a batch, or leave it out.")
    if _DATASET_NAME.fullmatch(words) and not isinstance(prompt.content, Prompt):
        raise InputError(
            f"calibration is {words!r}, but anybit downloads no dataset. "
            "Give a file, or leave it out."
        )
    if effort == "fast":
        return _from_examples(model, tokenizer, [prompt], "The prompt", effort, least=1)
    if not writes_text(model) or len(ids := windows.encode(tokenizer, words)) >= TOKENS[effort][0]:
        return _from_examples(model, tokenizer, [prompt], "calibration", effort)
    # A long prompt is cut into openings that each leave room to write.
    size = windows.prompt_size(model)
    if not ids:
        raise InputError("The tokenizer makes no tokens of the calibration prompt. Change it.")
    return Source(prompts=[ids[start : start + size] for start in range(0, len(ids), size)])


def _from_examples(
    model: nn.Module,
    tokenizer: Any,
    examples: list[Example],
    name: str,
    effort: str,
    least: int | None = None,
) -> Source:
    _check_reads_text(model, tokenizer)
    most = max(TOKENS[effort][1], statistics_tokens(model, effort))
    cut = windows.packed_windows(model, tokenizer, examples, most)
    tokens, least = sum(map(len, cut)), least or TOKENS[effort][0]
    if tokens < least:
        raise InputError(
            f"{name} has {tokens:,} tokens, and effort {effort!r} needs at least {least:,}. "
            "Give more text, or leave it out for the model to write its own."
        )
    count = -(-statistics_tokens(model, effort) // windows.window_size(model))
    return Source(windows.as_batches(model, cut), statistics_batches=count, is_text=True)


def _check_reads_text(model: nn.Module, tokenizer: Any) -> None:
    if not windows.reads_text(model):
        raise InputError(
            f"{type(model).__name__} reads no text. Pass `calibration` a list of its inputs."
        )
    if tokenizer is None:
        raise InputError("A calibration text needs a tokenizer: pass `tokenizer=`.")


def _from_batches(batches: list[Any], effort: str) -> Source:
    for index, batch in enumerate(batches):
        leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if isinstance(batch, str) or (tensors and not any(each.numel() for each in tensors)):
            raise InputError(
                f"calibration[{index}] is empty, or a text among batches. Each must be what the "
                "model's forward takes: a tensor, a tuple or a dict."
            )
    if effort == "best" and len(batches) < _LEAST_BATCHES_TO_DISTIL:
        raise InputError(
            f"calibration has {len(batches)} batches, and effort 'best' needs at least "
            f"{_LEAST_BATCHES_TO_DISTIL}, to hold some out. Give more, or split them."
        )
    return Source(batches)
