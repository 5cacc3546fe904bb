# The part of _native that deals with steps, caches and attention.
from collections.abc import Sequence

from anybit.backends.cpu._native import Element, InstructionSet, Operation, Value

PAGE_TOKENS: int
MAX_HEAD_DIM: int
EMBEDDED: int

class Program:
    def __init__(
        self,
        isa: InstructionSet,
        tokens: int,
        outputs: int,
        vocabulary: int,
        positions: int,
        pages: int,
        /,
    ) -> None: ...
    def append(self, operation: Operation, section: int, /) -> None: ...
    def run(
        self,
        chunks: Sequence[tuple[list[int], int, list[int], int]],
        adapters: Sequence[int],
        threads: int,
        timed: bool,
        has_embeddings: bool,
        /,
    ) -> list[float]: ...

def head_page_bytes(head_dim: int, element: Element, /) -> int: ...
def attention(
    q: Value,
    k: Value,
    v: Value,
    head_dim: int,
    scale: float,
    softcap: float,
    window: int,
    cache: int,
    page_stride: int,
    element: Element,
    out: Value,
    /,
) -> Operation: ...
