"""A checkpoint of ours."""

from typing import Any

from torch import Tensor

from anybit.conversion.exporters.floats import FloatExporter, Outcome
from anybit.conversion.matrices import Matrix
from anybit.formats import version_for
from anybit.formats.state import to_state


class OwnExporter(FloatExporter):
    _count = 0
    _version = 1

    def add_matrix(self, matrix: Matrix) -> Outcome:
        if (stored := matrix.store()) is None:
            return super().add_matrix(matrix)
        self.shards.add(to_state(matrix.key, stored.spec, stored.parts))
        self._count += 1
        self._version = max(self._version, version_for([stored.spec.format]))
        return Outcome(stored.spec.label, stored.codes_kept, stored.error)

    def add_floats(self, key: str, tensor: Tensor) -> None:
        self.shards.add({key: tensor})  # experts stay apart

    def finish(self) -> dict[str, Any]:
        entry = {
            "quant_method": "anybit",
            "format_version": self._version,
            "quantized_tensors": self._count,
            "activations": "int8",
            "converted_from": self.source.method,
        }
        # A GGUF file may hold only floats.
        return super().finish() | ({"quantization_config": entry} if self._count else {})
