"""Shows a sample as the model will see it, so that a misread file is noticed before training."""

from itertools import groupby

from tokenizers.decoders import DecodeStream

from anybit.engine.text.tokenizer import Tokenizer
from anybit.finetune.data import Sample

_LONGEST_PART = 400  # characters
_MOST_PARTS = 8


def preview(sample: Sample, tokenizer: Tokenizer) -> str:
    """The learned parts are in double brackets. The middle of a long sample is left out."""
    stream = DecodeStream(skip_special_tokens=False)
    pieces = [stream.step(tokenizer.backend, token) or "" for token in sample.ids.tolist()]
    parts = []
    marked = zip(sample.is_learned.tolist(), pieces, strict=True)
    for is_learned, run in groupby(marked, key=lambda each: each[0]):
        text = _printable(_shortened("".join(piece for _, piece in run)))
        parts.append(f"[[{text}]]" if is_learned else text)
    if len(parts) > _MOST_PARTS:
        parts[_MOST_PARTS // 2 : -_MOST_PARTS // 2] = [" (... more turns ...) "]
    return (
        f"{sample.place}, as the model sees it. It learns {sample.learned:,} of these "
        f"{len(sample.ids):,} tokens, those in [[ ]]:\n{''.join(parts)}"
    )


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_PART:
        return text
    half = _LONGEST_PART // 2
    return f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"


def _printable(text: str) -> str:
    """Data must not send commands to a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
