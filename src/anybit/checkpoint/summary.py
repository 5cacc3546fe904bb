"""What a checkpoint holds, with its checksums verified and every tensor checked as in a load."""

from dataclasses import dataclass
from pathlib import Path

from anybit.checkpoint.checksums import verify
from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.formats.state import damaged, from_state, possible_keys


@dataclass(frozen=True)
class TensorSummary:
    name: str
    shape: tuple[int, ...]
    quantized: bool
    format: str  # or the dtype of a tensor that is not quantized
    group_size: int | None
    offsets: bool
    weights: int
    bytes: int
    bits_per_weight: float
    rank: int = 0  # of a merged adapter's term


@dataclass(frozen=True)
class Summary:
    folder: str
    format_version: int | None  # None for a float checkpoint
    file_bytes: int
    weights: int
    bits_per_weight: float  # over all matrices, quantized or not
    tensors: list[TensorSummary]
    checksums: bool = False  # whether every file has them, and so was verified


def summarize(folder: Path) -> Summary:
    entry, paths = quantization_entry(folder), weight_files(folder)
    files = TensorFiles(paths)
    verified = [verify(path) for path in paths]
    quantized = set(files.quantized_keys(entry.get("quantized_tensors")) if entry else ())
    parts = {part for key in quantized for part in possible_keys(key)}
    tensors = []
    for key in sorted(quantized | (files.keys() - parts), key=_natural_order):
        if key in quantized:
            spec, _ = from_state(key, files)
            sizes = spec.rows * spec.cols, spec.stored_bytes, spec.bits_per_weight
            scheme = spec.format, spec.group_size, spec.offsets
            tensors.append(TensorSummary(key, spec.shape, True, *scheme, *sizes, spec.rank))
        else:
            tensor = files[key]
            if (
                key.endswith(("weight", "bias"))
                and tensor.element_size() > 1
                and not tensor.isfinite().all()
            ):
                raise damaged(key, "holds NaN or infinite values")
            dtype = str(tensor.dtype).removeprefix("torch.")
            sizes = tensor.numel(), tensor.nbytes, 8.0 * tensor.element_size()
            tensors.append(
                TensorSummary(key, tuple(tensor.shape), False, dtype, None, False, *sizes)
            )
    matrices = [each for each in tensors if len(each.shape) > 1]
    return Summary(
        folder=str(folder),
        format_version=entry["format_version"] if entry else None,
        file_bytes=sum(path.stat().st_size for path in paths),
        weights=sum(each.weights for each in tensors),
        bits_per_weight=8
        * sum(each.bytes for each in matrices)
        / max(1, sum(each.weights for each in matrices)),
        tensors=tensors,
        checksums=all(verified),
    )


def _natural_order(key: str) -> list[str]:
    return [piece.zfill(12) if piece.isdigit() else piece for piece in key.split(".")]
