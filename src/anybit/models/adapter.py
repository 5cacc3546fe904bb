"""What an adapter does to each layer, as PEFT would do it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anybit.checkpoint.adapter import KNOWN_SETTINGS as KNOWN_SETTINGS
from anybit.checkpoint.adapter import Adapter as Adapter
from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.formats.state import possible_keys
from anybit.ir.values import Update
from anybit.models.edits import Edited
from anybit.models.sources import (
    EXPERT_LAYERS,
    Shape,
    Source,
    expert_part,
    fused_name,
    has_codes,
    layer_name,
)

HEAD = "lm_head"
_EMBEDDINGS = ("embed_tokens", "wte", "wpe")
_PART = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_magnitude_vector|lora_embedding_[AB]"
    r"|trainable_tokens_(?:delta|original))(?:\.weight)?"
)
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.|$)")
# A trained token adds one to the rank of its table's update. With more than one for every so many
# columns, the table is smaller and faster in floats.
_COLUMNS_FOR_A_TOKEN = 8


class Tuning:
    """An adapter's tensors by layer. `vocabulary` is the size that it was trained with."""

    def __init__(self, adapter: Adapter, vocabulary: int) -> None:
        if (task := adapter.settings.get("task_type")) and task != "CAUSAL_LM":
            raise UnsupportedModelError(
                f"The adapter {adapter.folder} has task_type = {task!r}, and the engine runs "
                "causal language models."
            )
        self.vocabulary = vocabulary
        self._adapter, self._settings = adapter, adapter.settings
        self._modules: dict[str, str] = {}  # PEFT's name for each layer
        self._parts: dict[str, dict[str, str]] = {}  # the keys of each layer's LoRA and tokens
        self._saved: dict[str, list[str]] = {}  # the keys of each whole tensor, the best first
        self._unread: dict[str, str] = {}  # keys, and their layers
        self._visited: set[str] = set()
        self._fused: dict[str, Update] = {}  # by each expert's layer
        self._stacks: dict[str, Tensor] = {}  # fused experts that were saved whole
        self._replacements: dict[object, Edited] = {}  # kept, so that each is packed once
        for key in adapter.tensors:
            name = key.removeprefix("base_model.model.")
            if found := _PART.fullmatch(name):
                module = _WRAPPER.sub("", found[1])
                layer = layer_name(module)
                if found[1].endswith(".experts.base_layer"):  # one wrapper for each parameter
                    layer += ".base_layer"
                self._modules[layer] = module
                self._parts.setdefault(layer, {})[found[2]] = key
            else:
                name = layer_name(_WRAPPER.sub("", name))
                self._saved.setdefault(name, []).append(key)
                layer = name.rpartition(".")[0]
            self._unread[key] = layer
        for keys in self._saved.values():
            keys.sort(key=_is_frozen)

    @property
    def only_updates_products(self) -> bool:
        """If so, its tokens can share a step with any others'."""
        return not self._saved and not any(
            layer in _EMBEDDINGS or "trainable_tokens_delta" in parts
            for layer, parts in self._parts.items()
        )

    def vector(self, name: str, size: int) -> Tensor | None:
        key = self._saved_key(name)
        return self._floats(key, size).to(torch.float32, copy=True) if key else None

    def linear(
        self, layer: str, matrix: Edited, bias: Tensor | None = None, transposed: bool = False
    ) -> Edited:
        if key := self._saved_key(f"{layer}.weight"):
            matrix = self._replacement(key, matrix, matrix.source.shape, transposed)
        return self._low_rank(layer, matrix, bias)

    def table(self, layer: str, matrix: Edited, rows: int, tied_to: str | None = None) -> Edited:
        """An embedding or the head, resized to `rows`."""
        shape = rows, matrix.source.shape[1]
        if key := self._table_key(layer, tied_to):
            matrix = self._replacement(key, matrix, shape, is_table=True)
        elif shape != matrix.source.shape:
            if matrix not in self._replacements:
                self._replacements[matrix] = matrix.replaced(matrix.floats(rows))
            matrix = self._replacements[matrix]
        matrix = self._low_rank(layer, matrix, None)
        for owner in (layer, tied_to) if layer == HEAD else (layer,):
            if owner and "trainable_tokens_delta" in self._parts.get(owner, ()):
                return self._with_tokens(owner, tied_to, matrix)
        return matrix

    def expert(self, experts: str, count: int, index: int, layer: str, matrix: Edited) -> Edited:
        if key := self._saved_key(f"{experts}.{fused_name(layer)}"):
            (rows, cols), placement = matrix.source.shape, matrix.source.placement
            if key not in self._stacks:
                stacked_rows = rows if layer == "down_proj" else 2 * rows
                self._stacks[key] = self._floats(key, count, stacked_rows, cols)
            part = expert_part(self._stacks[key], layer, index)
            new = Edited(Source((rows, cols), lambda: part, placement))
            matrix = self._replacements.setdefault((key, index, layer), new)
        return self.linear(f"{experts}.{index}.{layer}", matrix)

    def unfuse(self, experts: str, count: int, inner: int, hidden: int) -> None:
        """Cuts the LoRA of Transformers' fused parameters into one for each expert's layer."""
        shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        found: dict[str, tuple[str, Shape]] = {}
        for layer in (experts, f"{experts}.base_layer"):
            if layer in self._parts:
                self._visited.add(layer)
                a, b = (
                    self._adapter.tensors.shape(self._key(layer, f"lora_{each}.weight"))
                    for each in "AB"
                )
                sides = (*b, 0)[0], (0, *a)[-1]
                is_down = sorted(sides) == sorted(shapes["down_proj"])
                found["down_proj" if is_down else "gate_up_proj"] = layer, sides
        # Before 0.19.1, PEFT took each expert's rows for its inputs.
        telling = [sides != shapes[name] for name, (_, sides) in found.items() if len({*sides}) > 1]
        is_older = telling[0] if telling else self._version() < (0, 19, 1)
        for name, (layer, _) in found.items():
            rank, scale = self._rank_and_scale(f"{self._modules[layer]}.{name}")
            rows, cols = shapes[name][::-1] if is_older else shapes[name]
            downs = self._take(layer, "lora_A.weight", count * rank, cols).view(count, rank, cols)
            ups = self._take(layer, "lora_B.weight", rows, rank * count).view(rows, rank, count)
            ups = ups.permute(2, 0, 1) * scale
            downs, ups = (ups.mT, downs.mT) if is_older else (downs, ups)
            for index in range(count):
                for each in (each for each in EXPERT_LAYERS if fused_name(each) == name):
                    update = Update(downs[index], expert_part(ups, each, index))
                    self._fused[f"{experts}.{index}.{each}"] = update

    def skip(self, layer: str) -> None:
        """For an expert's layer that another process holds."""
        for key in self._parts.get(layer, {}).values():
            self._unread.pop(key, None)
        self._saved_key(f"{layer}.weight")

    def check_all_read(self, is_elsewhere: Callable[[str], bool]) -> None:
        """`is_elsewhere` tells the layers that another process reads."""
        for key, layer in self._unread.items():
            if layer in self._visited:
                raise self._adapter.invalid(f"holds {key!r}, which its config does not call for")
            if not is_elsewhere(layer):
                raise UnsupportedModelError(
                    f"The adapter {self._adapter.folder} changes "
                    f"{self._modules.get(layer, layer or key)}, which this model lacks. Use the "
                    "model that it was trained on."
                )

    def _low_rank(self, layer: str, matrix: Edited, bias: Tensor | None) -> Edited:
        self._visited.add(layer)
        if update := self._fused.get(layer):
            matrix = matrix.then(update)
        parts, (rows, cols) = self._parts.get(layer, {}), matrix.source.shape
        if not any(each.startswith("lora_") for each in parts):
            return matrix
        rank, scale = self._rank_and_scale(self._pattern_name(self._modules[layer]))
        is_dora = self._settings.get("use_dora")
        if layer in _EMBEDDINGS and "lora_A.weight" not in parts:
            up = self._take(layer, "lora_embedding_A", rank, rows).T * scale
            matrix = matrix.then(Update(self._take(layer, "lora_embedding_B", cols, rank).T, up))
            if not is_dora:
                return matrix
            table = matrix.floats()  # an embedding's DoRA scales its columns
            magnitudes = self._take(layer, "lora_magnitude_vector", cols)
            return matrix.replaced(table.mul_(_gains(magnitudes, table.norm(dim=0))))
        down = self._take(layer, "lora_A.weight", rank, cols)
        update = Update(down, self._take(layer, "lora_B.weight", rows, rank) * scale)
        if is_dora:
            norms = torch.cat([run.norm(dim=1) for run in matrix.then(update).runs()])
            gains = _gains(self._take(layer, "lora_magnitude_vector", rows), norms)
            bias = matrix.bias(bias)
            shift = None if bias is None else (1 - gains) * bias  # DoRA does not scale the bias
            update = Update(down, update.up * gains[:, None], gains, shift)
        elif self._settings.get("lora_bias"):
            update = replace(update, shift=self._take(layer, "lora_B.bias", rows) * scale)
        return matrix.then(update)

    def _with_tokens(self, owner: str, tied_to: str | None, matrix: Edited) -> Edited:
        """The rows of `trainable_token_indices` are replaced, whatever their name says."""
        (rows, cols), by_layer = matrix.source.shape, self._adapter.token_indices
        names = (self._modules.get(each, each) for each in (owner, tied_to) if each)
        chosen = [own for name in names for end, own in by_layer.items() if name.endswith(end)]
        if not chosen or max(chosen[0], default=rows) >= rows:
            raise self._adapter.invalid(f"has no trainable_token_indices that fit {owner}")
        values = self._take(owner, "trainable_tokens_delta", len(chosen[0]), cols)
        self._unread.pop(self._parts[owner].get("trainable_tokens_original", ""), None)
        last = {token: row for row, token in enumerate(chosen[0])}  # where one is named twice
        tokens, values = torch.tensor(list(last), device="cpu"), values[list(last.values())]
        if len(tokens) * _COLUMNS_FOR_A_TOKEN > cols:
            return matrix.replaced(matrix.floats().index_copy_(0, tokens, values))
        selection = values.new_zeros(rows, len(tokens)).scatter_(0, tokens[None], 1)
        return matrix.then(Update(values - matrix.reader()(tokens), selection))

    def _table_key(self, layer: str, tied_to: str | None) -> str | None:
        """Loading one of two tied layers loads the other, unless PEFT made it a copy to train."""
        own = self._saved_key(f"{layer}.weight")
        theirs = self._saved.get(f"{tied_to}.weight", [])
        if own:
            same = theirs and layer == HEAD and self._adapter.tensors.same_weight(own, theirs[0])
            return theirs[0] if same else own
        is_copy = not self._settings.get("ensure_weight_tying") and any(
            each.rpartition(".")[2] == tied_to
            for each in self._settings.get("modules_to_save") or ()
        )
        return next((key for key in theirs if _is_frozen(key) or not is_copy), None)

    def _saved_key(self, name: str) -> str | None:
        keys = self._saved.get(name, [])
        for key in keys:
            for each in possible_keys(key):
                self._unread.pop(each, None)
        return keys[0] if keys else None

    def _replacement(
        self, key: str, old: Edited, shape: Shape, transposed: bool = False, is_table: bool = False
    ) -> Edited:
        if key not in self._replacements:
            files, placement = self._adapter.tensors, old.source.placement
            if has_codes(files, key):  # saved from a quantized model
                new = Edited.of(Source.of_codes(files, key, shape, placement))
            elif is_table:
                new = old.replaced(self._floats(key, *shape))
            else:
                transposed = transposed and files.shape(key) == shape[::-1]
                stored = self._floats(key, *(shape[::-1] if transposed else shape))
                new = Edited(Source(shape, lambda: stored.T if transposed else stored, placement))
            self._replacements[key] = new
        return self._replacements[key]

    def _pattern_name(self, module: str) -> str:
        """What `rank_pattern` is matched against: a parameter's name, if that was the target."""
        name, targets = f"{module}.weight", self._settings.get("target_parameters") or ()
        return name if any(f".{name}".endswith(f".{each}") for each in targets) else module

    def _rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = self._number(name, "r", "rank_pattern")
        alpha = self._number(name, "lora_alpha", "alpha_pattern")
        if not isinstance(rank, int) or rank < 1:
            raise self._adapter.invalid(f"gives {name} the rank {rank}")
        return rank, alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _number(self, module: str, key: str, patterns_key: str) -> Any:
        value, patterns = self._settings.get(key, 8), self._settings.get(patterns_key) or {}
        invalid = self._adapter.invalid
        if not isinstance(patterns, Mapping):
            raise invalid(f"has a {patterns_key} that is no JSON object")
        try:  # the first that matches the end of the name, as in PEFT
            matches = (v for each, v in patterns.items() if re.match(rf"(.*\.)?({each})$", module))
            value = next(matches, value)
        except re.error as error:
            raise invalid(f"has a bad pattern in {patterns_key}: {error}") from error
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise invalid(f"gives {module} the {key} {value!r}")
        return value

    def _version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"[0-9]{1,9}", str(self._settings.get("peft_version")))))

    def _key(self, layer: str, part: str) -> str:
        if (key := self._parts[layer].get(part)) is None:
            raise self._adapter.invalid(f"lacks {self._modules[layer]}.{part}")
        return key

    def _take(self, layer: str, part: str, *shape: int) -> Tensor:
        self._unread.pop(key := self._key(layer, part), None)
        return self._floats(key, *shape).float()

    def _floats(self, key: str, *shape: int) -> Tensor:
        if (found := self._adapter.tensors.shape(key)) != shape:
            raise CheckpointError(
                f"In the adapter {self._adapter.folder}, {key!r} has shape {list(found)}, where "
                f"the model and the rank need {list(shape)}. Use the model that it was trained on."
            )
        return self._adapter.floats(key)


def _is_frozen(key: str) -> bool:
    """Whether PEFT saved it from beneath a wrapper, where the model's own tensor stays."""
    return ".original_module." in key or ".base_layer." in key


def _gains(magnitudes: Tensor, norms: Tensor) -> Tensor:
    """A row of zeros stays so, where PEFT would divide by zero."""
    return (magnitudes / norms).nan_to_num(0, 0, 0)
