"""What an adapter does to each layer, as PEFT would do it."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from anybit.checkpoint.adapter import Adapter
from anybit.errors import UnsupportedModelError
from anybit.ir.values import Update
from anybit.models.adapter_tensors import TOKENS, AdapterTensors, is_frozen
from anybit.models.edits import Edited
from anybit.models.experts import ExpertLayout
from anybit.models.sources import Shape, Source, has_codes

HEAD = "lm_head"
ABSORBED = "kv_b_proj"  # latent attention folds this matrix into its queries and its output
_EMBEDDINGS = ("embed_tokens", "wte", "wpe")
# A trained token adds one to the rank of its table's update. With more than one for every so many
# columns, the table is smaller and faster in floats.
_COLUMNS_FOR_A_TOKEN = 8
_FIRST_UNTRANSPOSED = (0, 19, 1)  # earlier PEFTs took a fused expert's rows for its inputs


class Tuning:
    """`vocabulary` is the size that the adapter was trained with."""

    def __init__(self, adapter: Adapter, vocabulary: int) -> None:
        if (task := adapter.settings.get("task_type")) and task != "CAUSAL_LM":
            raise UnsupportedModelError(
                f"The adapter {adapter.folder} has task_type = {task!r}, and the engine runs "
                "causal language models."
            )
        self.vocabulary, self.tensors = vocabulary, AdapterTensors(adapter)
        self._adapter, self._settings = adapter, adapter.settings
        self._unfused: dict[str, Update] = {}  # by each expert's layer
        self._stacks: dict[str, Tensor] = {}  # fused experts that were saved whole
        self._replacements: dict[object, Edited] = {}  # kept, so that each is packed once

    @property
    def only_updates_products(self) -> bool:
        """If so, its tokens can share a program with any others'."""
        return self.tensors.are_all_lora and not any(
            layer in _EMBEDDINGS or layer.endswith(ABSORBED) or self.tensors.has_table_lora(layer)
            for layer in self.tensors.modules
        )

    def vector(self, name: str, *shape: int) -> Tensor | None:
        keys = self.tensors.saved(name)
        return self.tensors.floats(keys[0], *shape).to(torch.float32, copy=True) if keys else None

    def linear(
        self, layer: str, matrix: Edited, bias: Tensor | None = None, transposed: bool = False
    ) -> Edited:
        if keys := self.tensors.saved(f"{layer}.weight"):
            matrix = self._replacement(keys[0], matrix, matrix.source.shape, transposed)
        return self._with_lora(layer, matrix, bias)

    def table(
        self,
        layer: str,
        matrix: Edited,
        rows: int,
        tied_to: str | None = None,
        is_head: bool = False,
    ) -> Edited:
        """An embedding or the head, resized to `rows`."""
        shape = rows, matrix.source.shape[1]
        if key := self._table_key(layer, tied_to, is_head):
            matrix = self._replacement(key, matrix, shape, is_table=True)
        elif shape != matrix.source.shape:
            if matrix not in self._replacements:
                self._replacements[matrix] = matrix.replaced(matrix.floats(rows))
            matrix = self._replacements[matrix]
        matrix = self._with_lora(layer, matrix, None)
        for owner in (layer, tied_to) if is_head else (layer,):
            if owner and TOKENS in self.tensors.parts(owner):
                return self._with_tokens(owner, tied_to, matrix)
        return matrix

    def expert(
        self, experts: str, layout: ExpertLayout, index: int, layer: str, matrix: Edited
    ) -> Edited:
        """After `unfuse`."""
        if keys := self.tensors.saved(f"{experts}.{layout.fused_name(layer)}"):
            key, (rows, cols) = keys[0], matrix.source.shape
            if key not in self._stacks:
                hidden = rows if layer == "down_proj" else cols
                self._stacks[key] = self.tensors.floats(key, *layout.fused_shape(layer, hidden))
            part = layout.matrix(self._stacks[key], layer, index)
            new = Edited(Source((rows, cols), lambda: part, matrix.source.placement))
            matrix = self._replacements.setdefault((key, index, layer), new)
        name = f"{experts}.{index}.{layer}"
        matrix = self.linear(name, matrix)
        return matrix.then(self._unfused[name]) if name in self._unfused else matrix

    def unfuse(self, experts: str, layout: ExpertLayout, hidden: int) -> None:
        """Cuts the LoRA of Transformers' fused parameters into one for each expert's layer.

        PEFT's keys do not name the parameter, so the shapes must.
        """
        tensors, count, wide = self.tensors, layout.count, layout.fused_name("up_proj")
        shapes = {name: layout.shape(name, hidden) for name in (wide, "down_proj")}
        found: dict[str, tuple[str, tuple[int, ...]]] = {}
        for layer in filter(tensors.parts, (experts, f"{experts}.base_layer")):
            downs, ups = (tensors.shape(layer, f"lora_{each}.weight") for each in "AB")
            sides = ups[:1] + downs[1:]
            is_down = shapes["down_proj"] in ((sides, sides[::-1]) if layout.is_gated else (sides,))
            found["down_proj" if is_down else wide] = layer, sides
        telling = [sides != shapes[name] for name, (_, sides) in found.items() if len({*sides}) > 1]
        is_old = self._version() < _FIRST_UNTRANSPOSED and not layout.is_transposed
        if not layout.is_gated and found and (is_old or layout.inner == hidden):
            raise UnsupportedModelError(
                f"The adapter {self._adapter.folder} does not tell which of the experts' two "
                "matrices each of its tensors is for."
            )
        is_transposed = telling[0] if telling else is_old
        for name, (layer, _) in found.items():
            rank, scale = tensors.rank_and_scale(layer, name)
            rows, cols = shapes[name][::-1] if is_transposed else shapes[name]
            down = tensors.take(layer, "lora_A.weight", count * rank, cols).view(count, rank, cols)
            up = tensors.take(layer, "lora_B.weight", rows, rank * count).view(rows, rank, count)
            up = up.permute(2, 0, 1) * scale
            down, up = (up.mT, down.mT) if is_transposed else (down, up)
            for each in (each for each in layout.layers if layout.fused_name(each) == name):
                for index in range(count):
                    update = Update(down[index], layout.rows(up[index], each))
                    self._unfused[f"{experts}.{index}.{each}"] = update

    def _with_lora(self, layer: str, matrix: Edited, bias: Tensor | None) -> Edited:
        parts, take = self.tensors.parts(layer), self.tensors.take
        if not any(each.startswith("lora_") for each in parts):
            return matrix
        (rows, cols), (rank, scale) = matrix.source.shape, self.tensors.rank_and_scale(layer)
        is_dora = self._settings.get("use_dora")
        if self.tensors.has_table_lora(layer):
            up = take(layer, "lora_embedding_A", rank, rows).T * scale
            matrix = matrix.then(Update(take(layer, "lora_embedding_B", cols, rank).T, up))
            if not is_dora:
                return matrix
            table = matrix.floats()  # an embedding's DoRA scales its columns
            gains = _gains(take(layer, "lora_magnitude_vector", cols), table.norm(dim=0))
            return matrix.replaced(table.mul_(gains))
        down = take(layer, "lora_A.weight", rank, cols)
        update = Update(down, take(layer, "lora_B.weight", rows, rank) * scale)
        if is_dora:
            norms = torch.cat([run.norm(dim=1) for run in matrix.then(update).runs()])
            gains = _gains(take(layer, "lora_magnitude_vector", rows), norms)
            bias = matrix.bias(bias)
            shift = None if bias is None else (1 - gains) * bias  # DoRA does not scale the bias
            update = Update(down, update.up * gains[:, None], gains, shift)
        elif self._settings.get("lora_bias"):
            update = replace(update, shift=take(layer, "lora_B.bias", rows) * scale)
        return matrix.then(update)

    def _with_tokens(self, owner: str, tied_to: str | None, matrix: Edited) -> Edited:
        """Replaces the rows of `trainable_token_indices`."""
        (rows, cols), by_layer = matrix.source.shape, self._adapter.token_indices
        names = (self.tensors.modules.get(each, each) for each in (owner, tied_to) if each)
        chosen = [own for name in names for end, own in by_layer.items() if name.endswith(end)]
        if not chosen or max(chosen[0], default=rows) >= rows:
            raise self._adapter.invalid(f"has no trainable_token_indices that fit {owner}")
        values = self.tensors.take(owner, TOKENS, len(chosen[0]), cols)
        last = {token: row for row, token in enumerate(chosen[0])}  # where one is named twice
        tokens, values = torch.tensor(list(last), device="cpu"), values[list(last.values())]
        if len(tokens) * _COLUMNS_FOR_A_TOKEN > cols:
            return matrix.replaced(matrix.floats().index_copy_(0, tokens, values))
        selection = values.new_zeros(rows, len(tokens)).scatter_(0, tokens[None], 1)
        return matrix.then(Update(values - matrix.reader()(tokens), selection))

    def _table_key(self, layer: str, tied_to: str | None, is_head: bool) -> str | None:
        """Loading one of two tied layers loads the other, unless PEFT made it a copy to train."""
        own = self.tensors.saved(f"{layer}.weight")
        theirs = self.tensors.saved(f"{tied_to}.weight") if tied_to else []
        if own:  # where they are equal, the head uses the embedding's memory
            same = theirs and is_head and self._adapter.tensors.same_weight(own[0], theirs[0])
            return theirs[0] if same else own[0]
        copies = [each.rpartition(".")[2] for each in self._settings.get("modules_to_save") or ()]
        is_copy = tied_to in copies and not self._settings.get("ensure_weight_tying")
        return next((key for key in theirs if is_frozen(key) or not is_copy), None)

    def _replacement(
        self, key: str, old: Edited, shape: Shape, transposed: bool = False, is_table: bool = False
    ) -> Edited:
        if key not in self._replacements:
            files, placement = self._adapter.tensors, old.source.placement
            if has_codes(files, key):  # saved from a quantized model
                new = Edited.of(Source.of_codes(files, key, shape, placement))
            elif is_table:
                new = old.replaced(self.tensors.floats(key, *shape))
            else:
                transposed = transposed and files.shape(key) == shape[::-1]
                stored = self.tensors.floats(key, *(shape[::-1] if transposed else shape))
                new = Edited(Source(shape, lambda: stored.T if transposed else stored, placement))
            self._replacements[key] = new
        return self._replacements[key]

    def _version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"[0-9]{1,9}", str(self._settings.get("peft_version")))))


def _gains(magnitudes: Tensor, norms: Tensor) -> Tensor:
    """A row of zeros stays so, where PEFT would divide by zero."""
    return (magnitudes / norms).nan_to_num(0, 0, 0)
