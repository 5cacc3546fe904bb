"""The checkpoints that can be written."""

from collections.abc import Mapping
from types import MappingProxyType

from anybit.conversion.exporters.compressed_tensors import CompressedTensorsExporter
from anybit.conversion.exporters.floats import FloatExporter
from anybit.conversion.exporters.own import OwnExporter

EXPORTERS: Mapping[str, type[FloatExporter]] = MappingProxyType(
    {"anybit": OwnExporter, "float": FloatExporter, "compressed-tensors": CompressedTensorsExporter}
)
