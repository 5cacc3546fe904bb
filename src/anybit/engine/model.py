"""A model's folder, loaded as a graph."""

import math
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from anybit.backends.cpu.memory import release_freed_memory
from anybit.backends.placement import Placement, place
from anybit.checkpoint.config import quantization_entry, read_json
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.engine.config import EngineConfig
from anybit.engine.parallel.ranks import Ranks
from anybit.errors import InputError
from anybit.formats.state import SPEC_SUFFIX, read_spec
from anybit.ir.graph import Graph, Value
from anybit.ir.step import Capacity, Program, page_bytes
from anybit.models import Architecture, read_architecture
from anybit.models.adapter import Adapter
from anybit.models.partition import Share
from anybit.models.weights import Weights


class Model:
    def __init__(
        self,
        folder: Path,
        device: Placement | str | None = None,
        adapters: Iterable[str | os.PathLike[str]] = (),
        ranks: Ranks | None = None,
    ) -> None:
        architecture = read_architecture(read_json(folder / "config.json"))
        share = ranks.share if ranks else Share()
        check_split(architecture, share.parts, share.stages)
        loaded = [Adapter(os.fspath(each)) for each in adapters]
        entry, files = quantization_entry(folder), TensorFiles(weight_files(folder))
        if entry:
            files.quantized_keys(entry.get("quantized_tensors"))
        self.placement = (
            device if isinstance(device, Placement) else place(device, lambda: _formats(files))
        )
        weights, self._graph = Weights(files, self.placement, share, loaded), Graph(peers=ranks)
        _write(architecture, self._graph, weights, ranks)
        for adapter in loaded:
            adapter.check_all_read(partial(_is_elsewhere, share, architecture.layers))
        release_freed_memory()
        self._activations = entry.get("activations") if entry else None
        self.vocabulary = architecture.vocabulary
        self.context = architecture.context
        self.weight_bytes = weights.bytes

    @property
    def bytes_per_token(self) -> int:
        """Of the weights that one token multiplies by."""
        total = 0
        for settings in (node.settings for node in self._graph.nodes):
            chosen = settings.get("experts", ())[: settings.get("top_k")]
            matrices = [
                *settings.get("weights", ()),
                *(each for expert in chosen for each in expert),
            ]
            total += sum(each.data.nbytes for each in matrices)
        return total

    def page_bytes(self, config: EngineConfig) -> int:
        return page_bytes(self.placement.program, self._graph, config.kv_cache_dtype)

    def capture(self, config: EngineConfig, capacity: Capacity) -> Program:
        exact = (config.activations or self._activations) == "float"
        program, device = self.placement.program, self.placement.device
        return program(self._graph, capacity, config.kv_cache_dtype, exact, device)


def check_split(architecture: Architecture, parts: int, stages: int) -> None:
    for name, asked, counts in (
        ("tensor_parallel", parts, architecture.indivisibles),
        ("pipeline_parallel", stages, {"layers": architecture.layers}),
    ):
        if (most := math.gcd(*counts.values())) % asked:
            things = " and ".join(f"{count} {thing}" for thing, count in counts.items())
            choices = ", ".join(str(each) for each in range(1, most + 1) if most % each == 0)
            raise InputError(
                f"{name} is {asked}, which does not divide this model's {things}. "
                f"Use one of: {choices}."
            )


def _write(architecture: Architecture, g: Graph, w: Weights, ranks: Ranks | None) -> None:
    """Stages form a ring, so that the head is with the embedding, which it may be tied to, and
    with the rank that samples."""
    share, hidden = w.share, architecture.hidden
    if ranks and share.stage:
        x = g.exchange(ranks.receive, Value(hidden))
    else:
        x = architecture.embed(g, w)
    for layer in share.layers(architecture.layers):
        x = architecture.layer(g, w, x, layer)
    if share.stage == share.stages - 1:
        x = g.select_outputs(x)
    if ranks and share.stages > 1:
        g.exchange(ranks.send, Value(1, x.per_output), x)
        if share.stage:
            return
        x = g.exchange(ranks.receive, Value(hidden, per_output=True))
    architecture.head(g, w, x)


def _is_elsewhere(share: Share, layers: int, name: str) -> bool:
    """The first stage answers for whatever is in no layer."""
    number = re.search(r"\.([0-9]{1,9})\.", name)
    if number and int(number[1]) < layers:
        return int(number[1]) not in share.layers(layers)
    return share.stage > 0


def _formats(files: TensorFiles) -> set[str]:
    keys = [key.removesuffix(SPEC_SUFFIX) for key in files if key.endswith("weight" + SPEC_SUFFIX)]
    return {read_spec(key, files).format for key in keys}
