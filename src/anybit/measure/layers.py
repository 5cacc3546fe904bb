"""Times single layers beside their peers and beside plain reads of memory.

Each contestant takes its turn in every round, so that a noisy machine slows them alike, and each
cycles through enough copies of its weight that none stays in cache.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from anybit.backends import registry
from anybit.backends.cpu.memory import allocate
from anybit.backends.cpu.threads import thread_count
from anybit.backends.placement import Placement
from anybit.errors import InputError
from anybit.formats import Scheme
from anybit.tensor.quantized import linear, quantize_as

# SmolLM2-1.7B's attention, MLP up and MLP down, as rows by columns.
DEFAULT_SHAPES = ((2048, 2048), (8192, 2048), (2048, 8192))
MAX_ELEMENTS = 2**30

_CPU = torch.device("cpu")
_ROTATION_BYTES = 2**29
_MAX_COPIES = 4096
_TURN_SECONDS = 0.02
# Streams for each thread and prefetch distance. CPUs differ in which is fastest; the best counts.
_WAYS_TO_READ = ((1, 0), (1, 2048), (4, 0), (4, 1024))


@dataclass(frozen=True)
class Contestant:
    """`new_layer` returns a layer with a copy of the weight of its own, of `weight_bytes`."""

    new_layer: Callable[[], Callable[[Tensor], object]]
    weight_bytes: int
    input_dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class LayerSpeed:
    """Each figure is the median over the rounds."""

    rows: int
    cols: int
    tokens: int
    microseconds: float
    gigaops_per_second: float
    gigabytes_per_second: float
    read_gigabytes_per_second: float
    share_of_read_bandwidth: float
    speedups: dict[str, float]  # over each peer


@dataclass(frozen=True)
class LayerReport:
    format: str
    activations: str
    instruction_set: str
    threads: int
    layers: list[LayerSpeed]


def float32_peer(weight: Tensor) -> Contestant:
    return Contestant(
        lambda: partial(torch.nn.functional.linear, weight=weight.clone()), weight.nbytes
    )


@torch.no_grad()
def bench_layers(
    scheme: Scheme,
    shapes: Sequence[tuple[int, int]] = DEFAULT_SHAPES,
    token_counts: Sequence[int] = (1, 8, 512),
    activations: str = "int8",
    rounds: int = 9,
    peers: Mapping[str, Callable[[Tensor], Contestant]] | None = None,
) -> LayerReport:
    for rows, cols in shapes:
        if max(rows * cols, max(token_counts) * max(rows, cols)) > MAX_ELEMENTS:
            raise InputError(
                f"The weight, input and output may each have at most {MAX_ELEMENTS:,} elements. "
                "Choose a smaller size."
            )
    memory = allocate(_ROTATION_BYTES).fill_(1)
    generator = torch.Generator().manual_seed(0)
    layers = []
    for rows, cols in tqdm(shapes, desc="Timing", unit="shape", delay=0.5):
        weight = torch.randn(rows, cols, generator=generator) / cols**0.5
        contestants = {"anybit": _ours(weight, scheme, activations)}
        contestants |= {
            name: make(weight) for name, make in (peers or {"float32": float32_peer}).items()
        }
        rotations = {name: _Rotation(each) for name, each in contestants.items()}
        for tokens in token_counts:
            x = torch.randn(tokens, cols, generator=generator)
            layers.append(_race(rotations, memory, x, rows, rounds))
    kernels = Placement(_CPU, "", lambda: [scheme.format]).kernels
    return LayerReport(scheme.format, activations, kernels, thread_count(), layers)


def _ours(weight: Tensor, scheme: Scheme, activations: str) -> Contestant:
    quantized = quantize_as(weight, scheme, None, "The weight")
    parts = quantized._parts()

    def new_layer() -> Callable[[Tensor], object]:
        # Packed anew, as a load would, and not cloned.
        copy = quantized._from_parts(quantized._spec, parts, weight.dtype, weight.device)
        return partial(linear, weight=copy, activations=activations)

    return Contestant(new_layer, quantized.nbytes)


class _Rotation:
    def __init__(self, contestant: Contestant) -> None:
        self.contestant = contestant
        copies = min(_MAX_COPIES, max(2, -(-_ROTATION_BYTES // contestant.weight_bytes)))
        self.layers = itertools.cycle([contestant.new_layer() for _ in range(copies)])

    def seconds_per_call(self, x: Tensor) -> float:
        x = x.to(self.contestant.input_dtype)
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _TURN_SECONDS or not calls:
            next(self.layers)(x)
            calls += 1
        return elapsed / calls


def _read_bandwidth(memory: Tensor, way: tuple[int, int]) -> float:
    native = registry.load("cpu").kernels if memory.is_cpu else None
    start = time.perf_counter()
    if native:
        native.read_memory(memory, *way)
    else:
        passes = 1 if memory.is_cpu else 16  # so that a GPU's reads outlast the wait for them
        sums = [memory.view(torch.float32).sum() for _ in range(passes)]
        sums[-1].item()
        return passes * len(memory) / (time.perf_counter() - start)
    return len(memory) / (time.perf_counter() - start)


def read_bandwidth(device: torch.device = _CPU, rounds: int = 5) -> float:
    """Bytes a second: the median of the fastest way to read."""
    memory = allocate(_ROTATION_BYTES).fill_(1).to(device)
    return max(
        statistics.median(_read_bandwidth(memory, way) for _ in range(rounds))
        for way in _WAYS_TO_READ
    )


def _race(
    rotations: dict[str, _Rotation], memory: Tensor, x: Tensor, rows: int, rounds: int
) -> LayerSpeed:
    seconds: dict[str, list[float]] = {name: [] for name in rotations}
    reads: dict[tuple[int, int], list[float]] = {way: [] for way in _WAYS_TO_READ}
    for rotation in rotations.values():
        rotation.seconds_per_call(x)  # warms up
    for _ in range(rounds):
        for way, rates in reads.items():
            rates.append(_read_bandwidth(memory, way))
        for name, rotation in rotations.items():
            seconds[name].append(rotation.seconds_per_call(x))
    median = statistics.median
    ours, size = seconds.pop("anybit"), rotations["anybit"].contestant.weight_bytes
    fastest_reads = max(reads.values(), key=median)
    return LayerSpeed(
        rows=rows,
        cols=x.shape[1],
        tokens=len(x),
        microseconds=median(ours) * 1e6,
        gigaops_per_second=2 * rows * x.numel() / median(ours) / 1e9,
        gigabytes_per_second=size / median(ours) / 1e9,
        read_gigabytes_per_second=median(fastest_reads) / 1e9,
        share_of_read_bandwidth=median(
            size / own / rate for own, rate in zip(ours, fastest_reads, strict=True)
        ),
        speedups={
            name: median(peer / own for peer, own in zip(times, ours, strict=True))
            for name, times in seconds.items()
        },
    )
