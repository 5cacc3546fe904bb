"""A CRC-32 of each tensor, kept in its file's header.

There it travels with the weights, and a tool that writes them anew drops it or leaves it true.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from anybit.checkpoint.safetensors_file import SafetensorsFile
from anybit.errors import CheckpointError
from anybit.formats.state import damaged

METADATA_KEY = "anybit_checksums"
CHECKSUM_BYTES = 16  # for each tensor


def checksum(key: str, tensor: Tensor) -> str:
    """In hex, the CRC-32 of the key and then that of the bytes."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    data = flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data if len(flat) else b""
    return _crc([key.encode()]) + _crc([data])


def verify(path: Path) -> bool:
    """Raises if a tensor has changed. False if the file has no checksums."""
    file = SafetensorsFile(path)
    if (listed := file.metadata.get(METADATA_KEY)) is None:
        return False
    if not isinstance(listed, str) or len(listed) % 16 or not re.fullmatch("[0-9a-f]*", listed):
        raise CheckpointError(f"The checksums in {path} are damaged. Download or copy it again.")
    expected = defaultdict(set)  # two keys may have one CRC
    for start in range(0, len(listed), CHECKSUM_BYTES):
        expected[listed[start : start + 8]].add(listed[start + 8 : start + 16])
    for key in sorted(file.slots, key=lambda key: file.slots[key].start):
        sums = expected.get(_crc([key.encode(errors="replace")]))
        if sums and _crc(file.chunks(key)) not in sums:
            raise damaged(key, f"does not match its checksum in {path}")
    return True


def _crc(chunks: Iterable[bytes | memoryview]) -> str:
    value = 0
    for chunk in chunks:
        value = zlib.crc32(chunk, value)
    return f"{value:08x}"
