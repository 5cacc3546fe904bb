"""The KL divergence, which distilling lowers and the measuring tools report."""

import torch
from torch import Tensor


def divergence_terms(p: Tensor, q: Tensor) -> Tensor:
    """Of log-probabilities. Their sum over the last dimension is KL(p || q)."""
    return torch.where(p.isneginf(), 0, p.exp() * (p - q))
