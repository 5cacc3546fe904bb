from collections.abc import Sequence
from enum import Enum

class TableType(Enum):
    even = 0
    learned = 1
    fixed = 2

class ScaleType(Enum):
    int8 = 0
    float16 = 1
    exponent = 2

class Spec:
    def __init__(
        self,
        rows: int,
        cols: int,
        bits: int,
        group_size: int,
        table: TableType,
        scale: ScaleType,
        offsets: bool,
        /,
    ) -> None: ...
    @property
    def packed_bytes(self) -> int: ...

class InstructionSet:
    @property
    def name(self) -> str: ...
    @property
    def supported(self) -> bool: ...

def instruction_sets() -> list[InstructionSet]: ...
def set_parallel_for(function: int, /) -> None: ...
def pack(spec: Spec, parts: Sequence[int], packed: int, threads: int, /) -> None: ...
def unpack(spec: Spec, packed: int, parts: Sequence[int], threads: int, /) -> None: ...
def dequantize(
    spec: Spec, packed: int, rows: int, count: int, out: int, threads: int, /
) -> None: ...
def linear(
    isa: InstructionSet,
    spec: Spec,
    packed: int,
    x: int,
    bias: int,
    y: int,
    tokens: int,
    exact: bool,
    threads: int,
    /,
) -> None: ...
def fit(
    isa: InstructionSet,
    spec: Spec,
    weights: int,
    importance: int,
    parts: Sequence[int],
    threads: int,
    /,
) -> None: ...
def read_memory(
    isa: InstructionSet, data: int, size: int, streams: int, distance: int, threads: int, /
) -> int: ...
