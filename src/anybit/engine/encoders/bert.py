"""BERT and its relatives as a graph. A step packs whole texts, with no padding between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anybit.backends.dispatch import backend_for
from anybit.backends.placement import Precision, place
from anybit.checkpoint.adapter import has_terms, holds_adapter
from anybit.checkpoint.config import quantization_entry, read_json
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.checkpoint.unused import report_unused
from anybit.engine.config import EngineConfig
from anybit.engine.encoders.inputs import Tokens
from anybit.engine.encoders.recipe import Recipe
from anybit.errors import UnsupportedModelError
from anybit.ir.attention import MAX_HEAD_DIM
from anybit.ir.graph import Graph
from anybit.ir.step import EMBEDDED, PAGE_TOKENS, Capacity, Chunk, Extras
from anybit.ir.values import Matrix, Table, Value
from anybit.models.settings import MAX_LAYERS, Settings
from anybit.models.sources import ModelTensors, layer_name
from anybit.store.verified import verify_once

_WORDS = "embeddings.word_embeddings"


@dataclass(frozen=True)
class _Family:
    """The names of its layers. In the head's, {} stands for the base model's prefix."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = tuple(f"attention.self.{each}" for each in ("query", "key", "value"))
    attention: tuple[str, str] = ("attention.output.dense", "attention.output.LayerNorm")
    mlp: tuple[str, str, str] = ("intermediate.dense", "output.dense", "output.LayerNorm")
    head: tuple[str, str] = ("{}pooler.dense", "classifier")
    head_activation: Callable[[Tensor], Tensor] = torch.tanh
    has_types: bool = True
    counts_from_padding: bool = False  # positions start after the padding token's id


_ROBERTA = _Family(head=("classifier.dense", "classifier.out_proj"), counts_from_padding=True)
_FAMILIES: Mapping[str, _Family] = {
    "bert": _Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _Family(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        ("attention.out_lin", "sa_layer_norm"),
        ("ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ("pre_classifier", "classifier"),
        torch.relu,
        has_types=False,
    ),
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}


def read_family(config: Mapping[str, Any]) -> tuple[_Family, Settings]:
    """Raises UnsupportedModelError for a model that has no graph."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise UnsupportedModelError(
            f"The engine has graphs for the encoders {', '.join(_FAMILIES)}, and not for {kind!r}."
        )
    if kind == "distilbert":
        config = {**config, **{key: config.get(own) for key, own in _DISTILBERT_KEYS.items()}}
    s = Settings(config)
    for key in ("is_decoder", "add_cross_attention", "pruned_heads"):
        s.refuse_if(key, s.flag(key))
    positions = config.get("position_embedding_type")
    s.refuse_if("position_embedding_type", positions not in (None, "absolute"))
    head_dim, rest = divmod(s.count("hidden_size"), s.count("num_attention_heads"))
    s.refuse_if("num_attention_heads", bool(rest) or head_dim > MAX_HEAD_DIM)
    s.activation("hidden_act", "gelu")
    return _FAMILIES[kind], s


class Bert:
    """A `Backbone`. The three embeddings are summed here, and the graph starts from that sum."""

    pads = False

    def __init__(self, folder: Path, config: EngineConfig, recipe: Recipe) -> None:
        family, s = read_family(read_json(folder / "config.json"))
        entry, files = quantization_entry(folder), TensorFiles(weight_files(folder))
        norm = "embeddings.LayerNorm.weight"
        prefix = next((key.removesuffix(norm) for key in files if key.endswith(norm)), None)
        if prefix is None or recipe.answers:
            raise UnsupportedModelError("The engine's graph lacks this checkpoint's layout.")
        if holds_adapter(folder) or has_terms(files):
            raise UnsupportedModelError("The engine's graph of an encoder takes no adapter.")
        verify_once(weight_files(folder))
        if entry:
            files.quantized_keys(entry.get("quantized_tensors"))
        self.placement = place(config.device, files.formats)
        w = _Weights(ModelTensors(files, self.placement, packed={}, renamed={}), prefix)
        hidden, rows = s.count("hidden_size"), s.count("max_position_embeddings", 512)
        self.vocabulary = s.count("vocab_size")
        self._words = w.lookup(_WORDS, self.vocabulary, hidden)
        self._places = w.floats(f"{prefix}embeddings.position_embeddings", rows, hidden)
        self._types, self._padding = None, None
        if family.has_types:
            types = s.count("type_vocab_size", 2)
            self._types = w.floats(f"{prefix}embeddings.token_type_embeddings", types, hidden)
        if family.counts_from_padding:
            self._padding = s.count("pad_token_id", 1, least=0, most=rows - 2)
            rows -= self._padding + 1
        self.positions: int | None = rows
        self.width, self._head = hidden, None
        if recipe.pooling is None:
            self.width = len(s.table("id2label")) or s.count("num_labels", 2)
            self._head = _head(family, w, hidden, self.width)
        graph = _graph(family, s, w)
        report_unused(folder, [key for key in w.tensors.unread if f"{family.layers}." in key])
        # Each text takes whole pages, and a step's keys and values are not needed after it.
        tokens = max(config.max_num_tokens, rows)
        capacity = Capacity(tokens, tokens, rows, tokens // PAGE_TOKENS + config.max_batch_size)
        exact = (config.activations or (entry or {}).get("activations")) == "float"
        precision = Precision(config.kv_cache_dtype, exact)
        self._program = self.placement.capture(graph, capacity, precision)

    def run(self, batch: Sequence[Tokens]) -> Sequence[Tensor]:
        chunks: list[Chunk] = []
        lengths, page = [len(each.ids) for each in batch], 0
        for length in lengths:
            pages = list(range(page, page := page - (-length // PAGE_TOKENS)))
            chunks.append(([EMBEDDED] * length, 0, pages, length, Extras(spans=[(0, length)])))
        found = self._program.run(chunks, embeddings=self._embeddings(batch, lengths))
        states: Sequence[Tensor] = torch.from_numpy(found).split(lengths)
        if self._head is None:
            return states
        return [self._head(each[0]) for each in states]

    def _embeddings(self, batch: Sequence[Tokens], lengths: list[int]) -> Tensor:
        ids = _indices([each.ids for each in batch])
        if (padding := self._padding) is None:
            positions = _indices([range(length) for length in lengths])
        else:  # a padding token in the text has a position of its own, and is not counted
            counts = [each.cumsum(0) * each for each in (ids != padding).split(lengths)]
            positions = torch.cat(counts) + padding
        x = self._words(ids) + self._places[positions]
        if self._types is not None:
            types = _indices([each.types or [0] * len(each.ids) for each in batch])
            x += self._types[types.clamp(max=len(self._types) - 1)]
        return x


@dataclass(frozen=True)
class _Weights:
    """Names leave out the `prefix`, but for those of `floats`."""

    tensors: ModelTensors
    prefix: str

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensors.vector(layer_name(self.prefix + name), size)

    def matrix(self, layer: str, rows: int, cols: int) -> Matrix:
        matrix = self.tensors.source(layer_name(self.prefix + layer), (rows, cols)).matrix(None)
        bias = self.vector(f"{layer}.bias", rows)
        return replace(matrix, bias=bias.to(self.tensors.placement.device))

    def floats(self, layer: str, rows: int, cols: int) -> Tensor:
        read = self.tensors.source(layer_name(layer), (rows, cols)).reader()
        return read(torch.arange(rows, device="cpu"))

    def lookup(self, layer: str, rows: int, cols: int) -> Callable[[Tensor], Tensor]:
        """From indices to those rows, in fp32 on the CPU."""
        source = self.tensors.source(layer_name(self.prefix + layer), (rows, cols))
        matrix, device = source.matrix(None), self.tensors.placement.device
        if (spec := matrix.spec) is None:
            return source.reader()
        return lambda ids: backend_for(device).dequantize(spec, matrix.data, ids.to(device)).cpu()


def _graph(family: _Family, s: Settings, w: _Weights) -> Graph:
    g, hidden, inner = Graph(), s.count("hidden_size"), s.count("intermediate_size")
    head_dim, epsilon = hidden // s.count("num_attention_heads"), s.number("layer_norm_eps", 1e-12)

    def norm(x: Value, name: str) -> Value:
        weight, bias = (w.vector(f"{name}.{part}", hidden) for part in ("weight", "bias"))
        return g.norm(x, weight, epsilon, bias)

    placement = w.tensors.placement
    unused = torch.zeros(1, hidden, device="cpu")  # each step gives all of its embeddings
    x = g.embed(Table(placement.program.dense_matrix(unused, placement.device)))
    x = norm(x, "embeddings.LayerNorm")
    (output, first_norm), (up, down, second_norm) = family.attention, family.mlp
    for layer in range(s.count("num_hidden_layers", most=MAX_LAYERS)):
        at = f"{family.layers}.{layer}."
        g.section = "attention"
        q, k, v = g.linears(x, *(w.matrix(at + each, hidden, hidden) for each in family.qkv))
        mixed = g.attention(at, q, k, v, head_dim, head_dim**-0.5)
        x = norm(g.add(x, g.linear(mixed, w.matrix(at + output, hidden, hidden))), at + first_norm)
        g.section = "mlp"
        wide = g.linear(x, w.matrix(at + up, inner, hidden))
        wide = g.activate(s.activation("hidden_act", "gelu"), wide)
        x = norm(g.add(x, g.linear(wide, w.matrix(at + down, hidden, inner))), at + second_norm)
    g.select_outputs(x)
    return g


def _head(family: _Family, w: _Weights, hidden: int, labels: int) -> Callable[[Tensor], Tensor]:
    """From the first token's state to the logits."""

    def layer(name: str, rows: int) -> tuple[Tensor, Tensor]:
        bias = w.tensors.vector(layer_name(f"{name}.bias"), rows)
        return w.floats(name, rows, hidden), bias

    first, last = layer(family.head[0].format(w.prefix), hidden), layer(family.head[1], labels)
    return lambda x: functional.linear(family.head_activation(functional.linear(x, *first)), *last)


def _indices(runs: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor(list(chain.from_iterable(runs)), dtype=torch.int64, device="cpu")
