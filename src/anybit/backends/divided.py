"""Runs a graph that is divided between a device and the CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray
from torch import Tensor

from anybit.backends.placement import Placement, Precision
from anybit.ir.division import Division
from anybit.ir.step import Capacity, Chunk, Program


class _Link:
    """The CPU's whole step is a coroutine, which pauses while the device works. So it is one
    program, whose stretches share their buffers.

    The device's tensors may have more rows than the step, which pad a captured one.
    """

    def __init__(self) -> None:
        self.cpu_step: greenlet | None = None
        self._tensors: Sequence[Tensor] = ()

    def hand_over(self, *tensors: Tensor) -> None:
        assert self.cpu_step is not None
        self._tensors = tensors
        self.cpu_step.switch()
        self._tensors = ()

    def receive(self, output: Tensor) -> None:
        output.copy_(self._tensors[0][: len(output)])

    def hand_back(self, *tensors: Tensor) -> None:
        for results in tensors[:-1]:
            self._tensors[-1][: len(results)].copy_(results)
        getcurrent().parent.switch()


class DividedProgram:
    """Each side has its own program, and the caches of its own layers. They number pages alike."""

    def __init__(
        self,
        placements: Sequence[Placement],
        division: Division,
        capacity: Capacity,
        precision: Precision,
        caches_of: Self | None = None,
    ) -> None:
        """`placements` are the device's and the CPU's."""
        self.section_seconds: dict[str, float] | None = None
        self._link = _Link()
        sharing: Sequence[Program | None] = caches_of.programs if caches_of else (None, None)
        sides = zip(placements, division.linked(self._link), sharing, strict=True)
        self.programs: list[Program] = [
            placement.capture(graph, capacity, precision, other)
            for placement, graph, other in sides
        ]

    # A torch program on the CPU leaves this mode after the device's has, and so turns it on again.
    @torch.inference_mode()
    def run(
        self,
        chunks: Sequence[Chunk],
        adapters: Sequence[int] = (),
        embeddings: Tensor | None = None,
        hidden_states: bool = False,
    ) -> NDArray[np.float32]:
        (device, cpu), totals = self.programs, self.section_seconds
        cpu_totals: dict[str, float] = {}
        device.section_seconds, cpu.section_seconds = totals, None if totals is None else cpu_totals
        cpu_step = self._link.cpu_step = greenlet(partial(cpu.run, chunks, adapters, embeddings))
        try:
            result = device.run(chunks, adapters, embeddings, hidden_states)
            if cpu_step:  # which waits at its last hand-back
                cpu_step.switch()
        finally:
            if cpu_step:
                cpu_step.throw()
            self._link.cpu_step = None
        if totals is not None and (attention := cpu_totals.get("attention")):
            totals["mlp"] -= attention  # as which the device counts all of the CPU's time
            totals["attention"] = totals.get("attention", 0) + attention
        return result
