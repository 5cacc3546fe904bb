"""Turns a data file into sequences of tokens, each marked where the model is to learn."""

import os
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anybit.data.files import Example, read_examples
from anybit.errors import InputError
from anybit.quantization.calibration.windows import encode, example_text, has_start_token

IGNORED = -100
_MOST_BYTES = 2**29
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 128
_PIECE_CHARACTERS = 2**16  # a long text is tokenized in pieces, to bound the memory


@dataclass(frozen=True)
class Sample:
    ids: Tensor  # [tokens] int32
    is_learned: Tensor  # [tokens] bool, never the first

    @property
    def learned(self) -> int:
        return int(self.is_learned.sum())


def read_samples(path: Path, tokenizer: Any, max_length: int) -> list[Sample]:
    """A long text becomes several samples. A long chat or completion is cut short."""
    samples, cut = [], []
    for example in read_examples(path, _MOST_BYTES):
        if isinstance(example.content, str) and example.prompt_size is None:
            samples += _text_samples(example, tokenizer, max_length)
            continue
        whole = _answer_sample(example, tokenizer)
        samples.append(Sample(whole.ids[:max_length], whole.is_learned[:max_length]))
        if not samples[-1].learned:
            raise InputError(
                f"{example.place} has no answer within its first {max_length:,} tokens. Shorten "
                "its prompt, or raise --max-length."
            )
        if len(whole.ids) > max_length:
            cut.append(example.place)
    if cut:
        warnings.warn(
            f"{len(cut):,} of the examples are cut at {max_length:,} tokens, first {cut[0]}. "
            "--max-length raises the limit.",
            stacklevel=2,
        )
    return samples


def hold_out(samples: Sequence[Sample], path: Path) -> tuple[list[Sample], list[Sample]]:
    """Those to train on, and a few from all over the file that do not depend on the seed."""
    if len(samples) < 2:
        raise InputError(
            f"{path} makes only one sequence, and one must be held out. Give more data, a "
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


def _text_samples(example: Example, tokenizer: Any, max_length: int) -> list[Sample]:
    text = str(example.content)
    if not text.strip():
        raise InputError(f"{example.place} has an empty text. Remove it.")
    pieces = _pieces(text)
    ids = encode(tokenizer, next(pieces))
    # A model that was trained with a start token goes astray without one.
    start = [each for each in ids[:1] if each == tokenizer.bos_token_id]
    for piece in pieces:
        ids += tokenizer.encode(piece, add_special_tokens=False, verbose=False)
    body = torch.tensor(_ended(ids, tokenizer)[len(start) :], dtype=torch.int32)
    windows = (
        torch.cat([body.new_tensor(start), each]) for each in body.split(max_length - len(start))
    )
    return [Sample(each, torch.arange(len(each)) > 0) for each in windows if len(each) > 1]


def _pieces(text: str) -> Iterator[str]:
    """They part before a space, where a tokenizer would too."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def _ended(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _answer_sample(example: Example, tokenizer: Any) -> Sample:
    is_chat = not isinstance(example.content, str)
    if is_chat and not tokenizer.chat_template:
        raise InputError(
            f"{example.place} has messages, but the model has no chat template. Use an instruct "
            'model, or give {"prompt": ..., "completion": ...} as text.'
        )
    text = example_text(example, tokenizer)
    spans = _turns(example, tokenizer, text) if is_chat else [(example.prompt_size or 0, len(text))]
    if not any(start < end for start, end in spans):
        lack = "no assistant's message" if is_chat else "an empty completion"
        raise InputError(f"{example.place} has {lack}, so nothing to learn. Add one, or remove it.")
    try:
        is_bare = not (is_chat or has_start_token(tokenizer, text))
        found = tokenizer(
            text, add_special_tokens=is_bare, return_offsets_mapping=True, verbose=False
        )
        ids, ends = list(found["input_ids"]), [end for _, end in found["offset_mapping"]]
    except (NotImplementedError, KeyError) as error:
        raise InputError("This data needs the model's tokenizer.json. Add it.") from error
    is_learned = [any(start < end <= stop for start, stop in spans) for end in ends]
    if not is_chat:
        ids = _ended(ids, tokenizer)
        is_learned = [*is_learned[: len(ids) - 1], True]
    return Sample(torch.tensor(ids, dtype=torch.int32), torch.tensor([False, *is_learned[1:]]))


def _turns(example: Example, tokenizer: Any, text: str) -> list[tuple[int, int]]:
    """The characters of each of the assistant's turns, with the mark that ends it."""
    spans, chat = [], example.content
    assert not isinstance(chat, str)
    for index, message in enumerate(chat):
        if message["role"] != "assistant" or index < max(1, example.prompt_size or 0):
            continue
        before = example_text(replace(example, content=chat[:index]), tokenizer, is_open=True)
        after = example_text(replace(example, content=chat[: index + 1]), tokenizer)
        start = _shared_length(text, before)
        if text.startswith(after.rstrip()) and start >= _shared_length(before, after):
            spans.append((start, _shared_length(text, after)))
            continue
        # A template may write a turn otherwise once others follow, as to drop its reasoning.
        marks = [each for each in tokenizer.get_added_vocab() if after.rstrip().endswith(each)]
        mark = max(marks, key=len, default=None)
        turns = [] if mark is None else text.split(mark)[: after.count(mark)]
        if mark is None or len(turns) != after.count(mark):
            raise InputError(
                f"{example.place}: the chat template hides where message {index + 1} ends. Give "
                'each answer a line of its own, as {"prompt": [...], "completion": [...]}.'
            )
        end = len(mark.join(turns))
        header = _shared_length(turns[-1], before.rpartition(mark)[2])
        spans.append((end - len(turns[-1]) + header, end + len(mark)))
    return spans


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
