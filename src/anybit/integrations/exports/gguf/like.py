"""The layout of a float GGUF file of the same model, whatever its architecture.

Rows are found by their content, so they may have been reordered, split or stacked. A row's mark is
the sum of a random number for each of its values, which ignores the order of the columns too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anybit.conversion.importers.gguf.blocks import FLOAT_TYPES
from anybit.conversion.importers.gguf.header import Header, Place
from anybit.errors import InputError
from anybit.integrations.exports.gguf.layout import Layout, Move, Slot
from anybit.progress import progress
from anybit.quantization.plan import Target, other_tensors

# llama.cpp reads these as floats, or its own quantizer spares them.
_SPARED = re.compile(
    r"norm\.|ffn_gate_inp|ffn_router_|altup|laurel|position_embd|token_types|conv|attn_rel_b|indexer"
    r"|hc_|engram_gate|time_mix_(first|[wvag][012]|decay_w|lerp)|(?<!\.weight)$"
)
_REWRITTEN = re.compile(r"split\.|quantize\.|general\.(alignment|file_type|quantization_version)")
_PROBES = 64  # rows of each matrix, by which its tensors in the file are found
_WEIGHTS_AT_ONCE = 2**22
_NEARLY = 0.1  # of a vector's norm; two that differ by less are one tensor, tuned


@dataclass
class _Matrix:
    target: Target
    placed: Tensor  # a flag for each row


class FloatFile:
    def __init__(self, path: Path) -> None:
        self._header = Header(path)
        self._header.architecture  # noqa: B018 (it refuses a file that names none)
        for name, place in self._header.tensors.items():
            if place.kind.name not in FLOAT_TYPES:
                raise InputError(
                    f"--like needs a file of floats, and {name} in {path} is {place.kind.name}. "
                    "Convert the model with --outtype bf16."
                )
        self._dtypes = {FLOAT_TYPES[each.kind.name] for each in self._header.tensors.values()}

    def layout(self, model: Any, targets: Sequence[Target]) -> Layout:
        values = self._header.typed_values().items()
        layout = Layout({k: v for k, v in values if not _REWRITTEN.match(k) and v[0] != []})
        matrices = [_Matrix(each, torch.zeros(each.shape[0], dtype=torch.bool)) for each in targets]
        copied: dict[int, Place] = {}  # by the marks of the whole
        with progress("Matching", len(targets) + len(self._header.tensors)) as bar:
            probes = self._probes(matrices, bar.update)
            for name, place in self._header.tensors.items():
                marks = _file_marks(place)
                # A converter that writes 16 bits has its reason for each F32.
                is_spared = place.kind.name == "F32" and len(self._dtypes) > 1
                may_move = len(place.shape) > 1 and not (is_spared or _SPARED.search(name))
                found = {at for mark in marks.tolist() for at in probes.get(mark, ())}
                own = [matrices[at] for at in sorted(found) if may_move]
                if _fill(layout, name, place, marks, own):
                    layout.slots[name] = Slot(place.shape)
                else:
                    layout.slots[name] = Slot(place.shape, place.kind.name, partial(_read, place))
                    copied[int(marks.sum())] = place
                bar.update()
        self._check_matrices(model, matrices, copied)
        self._check_others(model, targets, copied)
        return layout

    def _probes(
        self, matrices: Sequence[_Matrix], done: Callable[[], object]
    ) -> dict[int, list[int]]:
        probes = defaultdict(list)
        for at, matrix in enumerate(matrices):
            values = matrix.target.matrix()
            rows = torch.linspace(0, len(values) - 1, _PROBES, dtype=torch.float64).long().unique()
            marks = {mark for each in self._dtypes for mark in _marks(values[rows], each).tolist()}
            for mark in marks - {0}:
                probes[mark].append(at)
            done()
        return probes

    def _check_matrices(
        self, model: Any, matrices: Sequence[_Matrix], copied: dict[int, Place]
    ) -> None:
        """The rows that were not placed must be in a tensor that is copied, as when transposed."""
        for matrix in (each for each in matrices if not each.placed.all()):
            target, placed = matrix.target, matrix.placed
            is_trimmed = placed.any() and placed[: int(placed.sum())].all()
            if is_trimmed and target.is_embedding(model):  # of rows that no token has
                continue
            left = target.matrix()[~placed]
            if not {int(_marks(left, each).sum()) for each in self._dtypes} & {0, *copied}:
                raise self._other_model(f"it lacks {target.key}")

    def _check_others(
        self, model: Any, targets: Sequence[Target], copied: dict[int, Place]
    ) -> None:
        """Converters change vectors in many ways, so only one that is nearly the same tells."""
        unknown = dict(copied)
        lost: dict[str, Tensor] = {}
        for key, tensor in other_tensors(model, targets).items():
            if tensor.is_floating_point() and tensor.numel():
                row = tensor.detach().cpu().float().reshape(1, -1)
                marks = {int(_marks(row + one, each)) for one in (0, 1) for each in self._dtypes}
                lost |= {} if marks & copied.keys() else {key: row}
                for mark in marks:
                    unknown.pop(mark, None)
        for key, row in lost.items():
            for place in unknown.values():
                if torch.Size(place.shape).numel() == row.numel():
                    theirs = _read(place).float().flatten()
                    change = min(
                        ((theirs - row - one).abs() for one in (0, 1)),
                        key=lambda each: float(each.sum()),
                    )
                    is_rounding = (change <= (row.abs() + theirs.abs()) / 256).all()
                    if change.norm() < _NEARLY * theirs.norm() and not is_rounding:
                        raise self._other_model(f"its {key} differs")

    def _other_model(self, reason: str) -> InputError:
        return InputError(
            f"{self._header.path} is not a file of this model: {reason}. Convert this very model "
            "with llama.cpp's convert_hf_to_gguf.py."
        )


def _fill(
    layout: Layout, name: str, place: Place, marks: Tensor, matrices: Sequence[_Matrix]
) -> bool:
    """Adds the moves that make this tensor of those matrices' rows, if they can."""
    dtype, found = FLOAT_TYPES[place.kind.name], []
    is_open = torch.ones(len(marks), dtype=torch.bool)
    # Where layers are copies of each other, each tensor takes its own.
    for matrix in sorted(matrices, key=lambda each: bool(each.placed.all())):
        if matrix.target.shape[1] != place.shape[-1] or not marks[is_open].any():
            continue
        values = matrix.target.matrix().cpu().to(dtype)
        places, rows = _paired(marks[is_open], _marks(values, dtype))
        places = is_open.nonzero()[places, 0]
        if not marks[places].any():
            continue
        runs = _runs(name, places, rows)
        if (columns := _column_order(place, runs, values)) is None:
            return False
        before = layout.columns.get(matrix.target.key, torch.arange(len(columns)))
        if matrix.placed.any() and not before.equal(columns):
            return False
        is_open[places] = False
        found.append((matrix, rows, runs, columns))
    if not found or marks[is_open].any():  # rows of zeros need no source
        return False
    for matrix, rows, runs, columns in found:
        matrix.placed[rows] = True
        layout.moves.setdefault(matrix.target.key, []).extend(runs)
        layout.set_columns(matrix.target.key, columns)
    return True


def _paired(wanted: Tensor, offered: Tensor) -> tuple[Tensor, Tensor]:
    """The places in each that have the same mark. Equal rows pair off in their order."""

    def distinct(marks: Tensor) -> Tensor:
        ordered, order = marks.sort(stable=True)
        earlier = torch.arange(len(marks)) - torch.searchsorted(ordered, ordered)
        return marks + earlier[order.argsort()]

    own, (ordered, order) = distinct(wanted), distinct(offered).sort()
    nearest = torch.searchsorted(ordered, own).clamp(max=len(ordered) - 1)
    places = (ordered[nearest] == own).nonzero()[:, 0]
    return places, order[nearest[places]]


def _runs(name: str, places: Tensor, rows: Tensor) -> list[Move]:
    starts, moves = (places.diff() != 1).nonzero()[:, 0] + 1, []
    for own, some in zip(places.tensor_split(starts), rows.tensor_split(starts), strict=True):
        is_range = bool((some.diff() == 1).all())
        span = slice(int(some[0]), int(some[-1]) + 1)
        moves.append(Move(name, int(own[0]), span if is_range else some))
    return moves


def _column_order(place: Place, runs: Sequence[Move], values: Tensor) -> Tensor | None:
    """The one in which the file has exactly these rows, if any."""
    ours = [values[each.rows] for each in runs]
    parts = zip(runs, ours, strict=True)
    theirs = [_read(_rows(place, run.first, len(own))) for run, own in parts]
    if all(map(torch.equal, ours, theirs)):
        return torch.arange(values.shape[1])
    own, other = torch.cat(ours), torch.cat(theirs)
    _, order = _paired(_marks(other.T, own.dtype), _marks(own.T, own.dtype))
    return order if own[:, order].equal(other) else None


@cache
def _numbers() -> Tensor:
    """One for each bfloat16, and 0 for either zero. Sums wrap around."""
    draw = torch.Generator().manual_seed(0)
    numbers = torch.randint(-(2**62), 2**62, (2**16,), generator=draw, device="cpu")
    numbers[0] = numbers[2**15] = 0
    return numbers


def _marks(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Of each row, as a file of that dtype would have it."""
    marks = []
    for some in values.split(max(1, _WEIGHTS_AT_ONCE // values.shape[1])):
        bits = some.cpu().to(dtype).bfloat16().view(torch.int16)
        marks.append(_numbers()[bits.int() + 2**15].sum(1))
    return torch.cat(marks)


def _file_marks(place: Place) -> Tensor:
    count = torch.Size(place.shape[:-1]).numel()
    step = max(1, _WEIGHTS_AT_ONCE // place.shape[-1])
    pieces = (_read(_rows(place, at, min(step, count - at))) for at in range(0, count, step))
    return torch.cat([_marks(each, each.dtype) for each in pieces])


def _rows(place: Place, first: int, count: int) -> Place:
    start = place.start + first * place.row_bytes
    return replace(place, start=start, shape=(count, place.shape[-1]))


def _read(place: Place) -> Tensor:
    return place.read().view(FLOAT_TYPES[place.kind.name])
