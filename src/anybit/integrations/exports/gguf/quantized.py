"""`anybit quantize --to gguf`: gives each tensor of the file a type, and writes its blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from anybit.checkpoint.staging import check_not_replaced, check_output_file
from anybit.conversion.importers.gguf.blocks import FLOAT_TYPES
from anybit.errors import InputError, suggestion
from anybit.formats import BLOCK
from anybit.formats.spec import Parts
from anybit.integrations.exports.export import Export
from anybit.integrations.exports.gguf.file import describe, header_bytes, shares, staged_gguf
from anybit.integrations.exports.gguf.layout import Layout
from anybit.integrations.exports.gguf.like import FloatFile
from anybit.integrations.exports.gguf.mixes import MIXES, SHORT_NAMES, UNIFORM, usual_types
from anybit.integrations.exports.gguf.modelfile import write_modelfile
from anybit.integrations.exports.gguf.named import check_named, named_layout
from anybit.integrations.exports.gguf.permuted import PermutedGrid
from anybit.nn.convert import is_transposed
from anybit.quantization.budget.choices import Choice
from anybit.quantization.config import QuantConfig
from anybit.quantization.plan import Target
from anybit.quantization.rounding.foreign.gguf_grids import GGUF_CHOICES, GGUF_GRIDS, GgufGrid
from anybit.quantization.rounding.grid import Grid

_DEFAULT = "Q4_K_M"
_LEFT_IN_FLOAT = ("per_layer_model_proj.weight",)  # as llama-quantize leaves it
_OWN_METADATA = 512  # bytes, at most, of the keys that llama.cpp's converter does not write


def float_type(dtype: torch.dtype | None) -> str:
    return next((name for name, each in FLOAT_TYPES.items() if each == dtype), "F32")


class GgufExport(Export):
    name = "gguf"
    takes = ("format", "bits", "size", "embedding_format", "skip", "overrides", "like")
    keeps_tower = False

    def __init__(self, output: Path, force: bool, settings: Mapping[str, Any]) -> None:
        super().__init__(output, force, settings)
        self._label: str | None = None  # of the file, if its name was chosen
        if "format" in settings or not self.config.has_budget:
            names = (*MIXES, *SHORT_NAMES, *UNIFORM)
            label = _known(settings.get("format", _DEFAULT), names, "name for a file")
            self._label = SHORT_NAMES.get(label, label)
        for each in (*settings.get("overrides", {}).values(), settings.get("embedding_format")):
            if each is not None:
                _known(each, (*GGUF_GRIDS, *FLOAT_TYPES), "type for a tensor")
        check_not_replaced(output, like := settings.get("like"))
        self._like = FloatFile(like) if like else None

    def check_output(self) -> None:
        check_output_file(self.output, self.force)

    def check_model(self, folder: Path) -> None:
        if not self._like:
            check_named(folder)

    def plan(self, model: Any, source: Path, targets: Sequence[Target]) -> list[Target]:
        if self._like:
            layout = self._like.layout(model, targets)
        else:
            layout = named_layout(model, source, self.output.stem)
        self._model, self._layout, self._groups = model, layout, layout.groups()
        self._source = source
        targets = [each for each in targets if each.key in layout.moves]
        self._types = fixed = self._fixed_types(targets)
        types = usual_types(self._label or _DEFAULT, layout) | fixed
        if self._label in MIXES:
            size = sum(each.padded_bytes(types[name]) for name, each in layout.slots.items())
            self.config = replace(self.config, size=header_bytes(layout) + size - _OWN_METADATA)
        planned = []
        self._members: dict[str, list[Target]] = defaultdict(list)
        for target in targets:
            if (kind := types[slot := self.group_of(target)]) not in FLOAT_TYPES:
                grid = self.final_grid(target, GGUF_GRIDS[kind])
                planned.append(replace(target, grid=grid, is_pinned=slot in fixed))
                self._members[slot].append(target)
        return planned

    def _fixed_types(self, targets: Sequence[Target]) -> dict[str, str]:
        """Those of the file's tensors that no budget may change."""
        layout, own = self._layout, float_type(self._model.dtype)
        half = "F16" if own == "F32" else own
        fitted = {slot for each in targets for slot in layout.slots_of(each.key)}
        types = {
            name: slot.type or half
            for name, slot in layout.slots.items()
            if slot.type or name not in fitted or slot.shape[-1] % BLOCK or name in _LEFT_IN_FLOAT
        }
        # What must stay in F32 is no match for a pattern.
        targets = [each for each in targets if not layout.slots[self.group_of(each)].type]
        asked = self.asked_formats(self._model, targets, lambda each: layout.slots_of(each.key))
        chosen: dict[str, str | None] = {}
        for target in targets:
            kind = (asked[target.key] or own).upper() if target.key in asked else None
            if chosen.setdefault(group := self.group_of(target), kind) != kind:
                raise InputError(
                    f"GGUF joins {target.key} with others in {group}, which has one type. "
                    "Give a pattern that covers them all."
                )
            if kind and kind in GGUF_GRIDS and not GGUF_GRIDS[kind].stored_bytes(target.shape):
                fitting = [n for n, each in GGUF_GRIDS.items() if each.stored_bytes(target.shape)]
                raise InputError(
                    f"{kind} cannot hold {group}, whose rows have {target.shape[1]} weights. "
                    f"Choose from {', '.join([*fitting, *FLOAT_TYPES])}."
                )
            types |= dict.fromkeys(self._groups[target.key], kind) if kind else {}
        return types

    def choices(self, config: QuantConfig) -> Sequence[Choice]:
        return GGUF_CHOICES

    def group_of(self, target: Target) -> str:
        return self._groups[target.key][0]

    def final_grid(self, target: Target, chosen: Grid) -> Grid:
        order = self._layout.columns.get(target.key)
        return chosen if order is None else PermutedGrid(chosen, tuple(order.tolist()))

    def other_bytes(self, targets: Sequence[Target], limit: int) -> int:
        slots = self._layout.slots
        return header_bytes(self._layout) + sum(
            slots[name].padded_bytes(kind)
            for name, kind in self._types.items()
            if kind in FLOAT_TYPES
        )

    def header_bytes(self, target: Target, grid: Grid, limit: int) -> int:
        """The first of a group answers for its padding, and for rows stored twice or not at all."""
        members, slots = self._members[self.group_of(target)], self._layout.slots
        if target.key != members[0].key:
            return 0
        kind = _unwrapped(grid).name
        whole = sum(slots[name].padded_bytes(kind) for name in self._groups[target.key])
        return whole - sum(grid.stored_bytes(each.shape) or 0 for each in members)

    def write(
        self, targets: Sequence[Target], fitted: Iterable[Parts], config: QuantConfig
    ) -> None:
        layout, types = self._layout, dict(self._types)
        for target in targets:
            types |= dict.fromkeys(self._groups[target.key], _unwrapped(target.grid).name)
        label = self._label or _nearest_label(layout, types)
        with staged_gguf(self.output, self.force, layout, types, label) as file:
            for key in layout.moves.keys() - {target.key for target in targets}:
                weight = self._model.get_parameter(key)
                layer = self._model.get_submodule(key.rpartition(".")[0])
                file.put_floats(key, weight.T if is_transposed(layer) else weight)
            for target, parts in zip(targets, fitted, strict=True):
                file.put_blocks(target.key, _unwrapped(target.grid).blocks(parts))
        write_modelfile(self.output, self._source)
        self.result = describe(self.output, layout, types, label)


def _known(name: object, names: Sequence[str], what: str) -> str:
    if (upper := str(name).strip().upper()) not in names:
        hint = suggestion(upper, names)
        if upper in FLOAT_TYPES:
            hint = " For floats, use `anybit convert --to gguf`."
        raise InputError(
            f"{upper} is no {what} that anybit writes in GGUF.{hint} "
            f"Choose from {', '.join(names)}."
        )
    return upper


def _unwrapped(grid: Grid) -> GgufGrid:
    inner = grid.inner if isinstance(grid, PermutedGrid) else grid
    assert isinstance(inner, GgufGrid)
    return inner


def _nearest_label(layout: Layout, types: Mapping[str, str]) -> str:
    """By the type that holds the most weights."""
    counts = Counter({each.format: each.weights for each in shares(layout, types)})
    kind = counts.most_common(1)[0][0]
    return SHORT_NAMES.get(kind, kind)
