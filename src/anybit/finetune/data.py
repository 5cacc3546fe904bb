"""Turns a data file into sequences of tokens, each marked where the model is to learn."""

import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anybit.data.examples import Example
from anybit.data.files import read_examples
from anybit.data.tokens import as_windows, blamed_on, check_template, text_ids
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError

IGNORED = -100
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 128
_SPLIT_TEXT_LENGTH = 1024
_LONGEST_WHOLE_TEXT = 8192  # past this, a row's text costs far less in parts


@dataclass(frozen=True)
class Sample:
    ids: Tensor  # [tokens] int32
    is_learned: Tensor  # [tokens] bool, never the first
    place: str = ""  # in its file

    @property
    def learned(self) -> int:
        return int(self.is_learned.sum())


def context_of(config: Any) -> int | None:
    """The most tokens that a model can hold, by its Transformers config."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def read_samples(
    file: os.PathLike[str],
    tokenizer: Tokenizer,
    max_length: int | None = None,
    context: int | None = None,
) -> list[Sample]:
    """A long text becomes several samples. A chat or a completion that does not fit is refused."""
    if max_length and context and max_length > context:
        raise InputError(f"--max-length is past the model's context. Use {context} or less.")
    samples = []
    for example in read_examples(file):
        if isinstance(example.content, str) and example.prompt_size is None:
            samples += _text_samples(example, tokenizer, max_length, context)
            continue
        for sample in _answer_samples(example, tokenizer):
            _check_fits(sample, max_length, context)
            samples.append(sample)
    return samples


def hold_out(samples: Sequence[Sample], name: str) -> tuple[list[Sample], list[Sample]]:
    """Those to train on, and a few from all over the file that do not depend on the seed."""
    if len(samples) < 2:
        raise InputError(
            f"{name} makes only one sequence, and one must be held out. Give more data, a "
            "--held-out file, or a smaller --max-length."
        )
    count = max(1, min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(samples))))
    held = set(random.Random(0).sample(range(len(samples)), count))
    seen = [each for at, each in enumerate(samples) if at not in held]
    return seen, [samples[at] for at in sorted(held)]


def batches(samples: Sequence[Sample], size: int, seed: int) -> Iterator[list[Sample]]:
    """Without end, in a new order for each epoch."""
    order, shuffler = list(samples), random.Random(seed)
    while True:
        shuffler.shuffle(order)
        yield from (order[start : start + size] for start in range(0, len(order), size))


def split_by_tokens(samples: Sequence[Sample], tokens: int) -> list[list[Sample]]:
    """Runs of similar lengths, which each take at most that many tokens once padded."""
    runs: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda each: -len(each.ids)):
        longest = len(runs[-1][0].ids) if runs else 0
        if not runs or (len(runs[-1]) + 1) * longest > tokens:
            runs.append([])
        runs[-1].append(sample)
    return runs


def padded(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """Ids, and each position's next token or IGNORED. Padding follows, so it needs no mask."""
    shape = len(samples), max(len(each.ids) for each in samples) - 1
    ids, labels = torch.zeros(shape, dtype=torch.int64), torch.full(shape, IGNORED)
    for row, each in enumerate(samples):
        ids[row, : len(each.ids) - 1] = each.ids[:-1]
        labels[row, : len(each.ids) - 1] = each.ids.where(each.is_learned, IGNORED)[1:]
    return ids, labels


def _text_samples(
    example: Example, tokenizer: Tokenizer, max_length: int | None, context: int | None
) -> list[Sample]:
    ids = _ended(list(text_ids(str(example.content), tokenizer)), tokenizer)
    whole = min(_LONGEST_WHOLE_TEXT, context or _LONGEST_WHOLE_TEXT)
    fits = not example.is_whole_file and len(tokenizer.start_ids) + len(ids) <= whole
    length = max_length or (whole if fits else min(_SPLIT_TEXT_LENGTH, whole))
    samples = [
        _sample(each, [True] * len(each), example)
        for each in as_windows(ids, tokenizer, length)
        if len(each) > 1
    ]
    if not samples:
        raise InputError(f"{example.place} has under two tokens, so nothing to learn. Remove it.")
    return samples


def _answer_samples(example: Example, tokenizer: Tokenizer) -> list[Sample]:
    """A chat makes several where its template rewrites an answer once other turns follow it."""
    if isinstance(example.content, str):
        sample = _sample(*_completion_ids(example, tokenizer), example)
        if not sample.learned:
            raise InputError(f"{example.place} has under two tokens. Give it a prompt.")
        return [sample]
    check_template(example, tokenizer)
    with blamed_on(example):
        encoded = tokenizer.encode_example(example.content, example.tools, example.prompt_size or 0)
    return [_sample(ids, is_learned, example) for ids, is_learned in encoded]


def _check_fits(sample: Sample, max_length: int | None, context: int | None) -> None:
    size = f"{sample.place} has {len(sample.ids):,} tokens"
    if context and len(sample.ids) > context:
        raise InputError(f"{size}, and the model holds {context:,}. Shorten it, or remove it.")
    if max_length and len(sample.ids) > max_length:
        raise InputError(
            f"{size}, and --max-length is {max_length:,}. Drop that flag, or shorten the example."
        )


def _completion_ids(example: Example, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """Tokenized with its prompt, as one text. A token that spans the two is learned."""
    start = tokenizer.start_ids
    found = tokenizer.backend.encode(example.content, add_special_tokens=False)
    start = [] if found.ids[:1] == start[:1] else start
    ids = _ended([*start, *found.ids], tokenizer)
    is_learned = [False] * len(start) + [end > example.prompt_size for _, end in found.offsets]
    return ids, [*is_learned[: len(ids) - 1], True]


def _ended(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    end = tokenizer.eos_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _sample(ids: list[int], is_learned: list[bool], example: Example) -> Sample:
    mask = torch.tensor([False, *is_learned[1:]])
    return Sample(torch.tensor(ids, dtype=torch.int32), mask, example.place)
