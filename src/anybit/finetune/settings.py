"""What `anybit finetune` can be told. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Training:
    """docs/finetuning.md describes each setting."""

    steps: int | None = None  # in place of `epochs`
    epochs: int = 1
    batch_size: int = 8
    max_length: int | None = None
    learning_rate: float = 2e-4
    rank: int = 16
    alpha: int | None = None
    dora: bool = False
    seed: int = 0
    check_every: int = 50
    fsdp: bool = False
