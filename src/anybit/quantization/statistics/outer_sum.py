"""A sum of `outer(x, x)` over tokens, of which only the lower half is computed."""

import torch
from torch import Tensor

from anybit.quantization.statistics.float32 import in_cache_slices

_PANEL = 192  # rows that one product adds to
_LEAST_TOKENS_IN_INT8, _MOST_TOKENS_IN_INT8 = 256, 2048


class OuterSum:
    def __init__(self, cols: int, device: torch.device) -> None:
        self._panels = [
            torch.zeros(
                min(_PANEL, cols - start),
                min(start + _PANEL, cols),
                dtype=torch.float32,
                device=device,
            )
            for start in range(0, cols, _PANEL)
        ]
        self._is_int8 = device.type == "cpu" and _multiplies_int8()
        # Scaling an int8 product costs as much as 170 of its tokens, so they wait for others.
        self._waiting: list[Tensor] = []
        self._enough = min(max(cols // 2, _LEAST_TOKENS_IN_INT8), _MOST_TOKENS_IN_INT8)

    def add(self, x: Tensor, weights: Tensor) -> None:
        """x: [tokens, cols]; weights: [tokens]."""
        roots = weights.sqrt()[:, None]
        if not self._is_int8:
            return self._add_floats(x * roots)
        for some in in_cache_slices(len(x), x.shape[1], x.device):
            if sum(map(len, self._waiting)) >= _MOST_TOKENS_IN_INT8:
                self._add_waiting()
            self._waiting.append((x[some] * roots[some]).bfloat16())
        if sum(map(len, self._waiting)) >= self._enough:
            self._add_waiting()

    def panels(self) -> list[Tensor]:
        """Each has some rows, as far as the diagonal."""
        self._add_waiting()
        return self._panels

    def _add_floats(self, x: Tensor) -> None:
        for panel in self._panels:
            rows, end = panel.shape
            panel.addmm_(x[:, end - rows : end].T, x[:, :end])

    def _add_waiting(self) -> None:
        pieces, self._waiting = self._waiting, []
        if sum(map(len, pieces)) < _LEAST_TOKENS_IN_INT8:
            return self._add_floats(torch.cat(pieces).float()) if pieces else None
        codes, scales = _in_int8(pieces)
        for panel in self._panels:
            rows, end = panel.shape
            own = slice(end - rows, end)
            sums = torch._int_mm(codes[:, own].contiguous().T, codes[:, :end])
            panel.addcmul_(sums.float().mul_(scales[own, None]), scales[:end])


def _multiplies_int8() -> bool:
    """Then it is five times as fast as fp32. Elsewhere torch falls back on a plain loop."""
    has_vnni = getattr(torch.cpu, "_is_vnni_supported", bool)()
    return bool(has_vnni and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _in_int8(pieces: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Their codes, joined, and each column's scale. Rounding adds about 1% at most to an entry of
    the diagonal, which damping raises by far more."""
    scales = torch.stack([each.abs().amax(0) for each in pieces]).amax(0).float() / 127
    inverses = 1 / scales.clamp(min=2.0**-120)
    codes = [each.float().mul_(inverses).round_().to(torch.int8) for each in pieces]
    return torch.cat(codes), scales
