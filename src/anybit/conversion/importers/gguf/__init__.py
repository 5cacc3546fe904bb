"""A GGUF file, from which the config and the tokenizer come too."""

import math
from collections.abc import Iterator
from pathlib import Path

from anybit.checkpoint.shards import write_json
from anybit.conversion.experts import ExpertLayout
from anybit.conversion.importers.gguf.architectures import read_architecture
from anybit.conversion.importers.gguf.blocks import FLOAT_TYPES
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.importers.gguf.ollama import respell
from anybit.conversion.importers.gguf.sampling import read_sampling
from anybit.conversion.importers.gguf.settings import read_config
from anybit.conversion.importers.gguf.tensors import ModelTensors
from anybit.conversion.importers.gguf.tokenizer import Vocabulary
from anybit.conversion.matrices import Matrix
from anybit.conversion.source import Item, Source


def open_gguf(path: Path) -> Source:
    header = Header(path)
    respell(header)
    architecture = read_architecture(header)
    config = read_config(header, architecture)
    vocabulary = Vocabulary(header)
    generation = vocabulary.special_ids | read_sampling(header)
    tensors = ModelTensors(header, architecture, config)
    places = [place for each in tensors.places.values() for place in each]
    total, done = sum(place.bytes for place in places), 0
    # Such a file becomes a float folder, whose experts Transformers reads without our help.
    is_float = all(place.kind.name in FLOAT_TYPES for place in places)

    def items() -> Iterator[Item]:
        nonlocal done
        experts = ExpertLayout(config)
        for key, own in tensors.places.items():
            done += sum(place.bytes for place in own)
            item = tensors.read(key)
            if isinstance(item, Matrix):
                yield item
            else:
                yield from (experts.arrange(key, item) if is_float else {key: item}).items()
        experts.check_finished()

    def write_side_files(folder: Path) -> None:
        write_json(folder / "generation_config.json", generation)
        vocabulary.write(folder)

    return Source(
        "gguf",
        config | vocabulary.special_ids,
        items(),
        lambda: done / total,
        write_side_files,
        sum(math.prod(place.shape) for place in places),
    )
