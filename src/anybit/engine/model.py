"""A model's folder, loaded as a graph."""

from pathlib import Path

from anybit.backends.cpu.memory import release_freed_memory
from anybit.backends.graph import Graph
from anybit.backends.placement import Placement, place
from anybit.backends.step import Capacity, Program, page_bytes
from anybit.checkpoint.config import quantization_entry, read_json
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.engine.config import EngineConfig
from anybit.formats.state import SPEC_SUFFIX, read_spec
from anybit.models import read_architecture
from anybit.models.weights import Weights


class Model:
    def __init__(self, folder: Path, device: Placement | str | None = None) -> None:
        architecture = read_architecture(read_json(folder / "config.json"))
        entry, files = quantization_entry(folder), TensorFiles(weight_files(folder))
        if entry:
            files.quantized_keys(entry.get("quantized_tensors"))
        self.placement = (
            device if isinstance(device, Placement) else place(device, lambda: _formats(files))
        )
        weights, self._graph = Weights(files, self.placement), Graph()
        architecture.forward(self._graph, weights)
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


def _formats(files: TensorFiles) -> set[str]:
    keys = [key.removesuffix(SPEC_SUFFIX) for key in files if key.endswith("weight" + SPEC_SUFFIX)]
    return {read_spec(key, files).format for key in keys}
