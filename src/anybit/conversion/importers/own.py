"""Our own checkpoints, for exporting."""

from collections.abc import Iterator

from anybit.checkpoint.config import check_version
from anybit.conversion.matrices import Matrix, Stored
from anybit.conversion.source import Entry, Tensors
from anybit.formats.state import from_state, possible_keys


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    check_version(entry)
    for key in tensors.files.quantized_keys(entry.get("quantized_tensors")):
        spec, parts = from_state(key, tensors.files)
        tensors.drop(*possible_keys(key))
        yield Stored(key=key, label=spec.label, spec=spec, parts=parts)
