"""How Transformers lays a mixture's experts out in its fused parameters."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ExpertLayout:
    count: int
    inner: int
    is_gated: bool = True
    has_bias: bool = False
    is_transposed: bool = False  # each expert's matrix is [cols, rows]
    is_concatenated: bool = True  # gate rows lie above up rows, or else they alternate

    @property
    def layers(self) -> tuple[str, ...]:
        return ("gate_proj", "up_proj", "down_proj")[not self.is_gated :]

    def fused_name(self, layer: str) -> str:
        return "gate_up_proj" if self.is_gated and layer != "down_proj" else layer

    def shape(self, layer: str, hidden: int) -> tuple[int, int]:
        """Of one expert's layer, or of its slice of a fused parameter, untransposed."""
        rows = self.inner * (2 if layer == "gate_up_proj" else 1)
        return (hidden, rows) if layer == "down_proj" else (rows, hidden)

    def fused_shape(self, layer: str, hidden: int) -> tuple[int, ...]:
        shape = self.shape(self.fused_name(layer), hidden)
        return self.count, *(shape[::-1] if self.is_transposed else shape)

    def matrix(self, fused: Tensor, layer: str, index: int) -> Tensor:
        return self.rows(fused[index].T if self.is_transposed else fused[index], layer)

    def rows(self, fused: Tensor, layer: str) -> Tensor:
        """The layer's own, among one expert's."""
        if self.fused_name(layer) == layer:
            return fused
        second = int(layer == "up_proj")
        return (
            fused[second * self.inner :][: self.inner] if self.is_concatenated else fused[second::2]
        )
