"""Records a step's launches as a graph, which replays them with no Python in between."""

from collections.abc import Callable

import torch
from torch import Tensor


class Recorder:
    """Its graphs share one pool of memory, so a replay's result lasts only until the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._pool = self._module.graph_pool_handle()
        self._stream = self._module.Stream(device)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`step` is run once first, so it must be safe to repeat."""
        module, index, stream = self._module, self._device.index, self._stream
        with torch.accelerator.device_index(index):
            # Compiling, tuning and cuBLAS's start cannot be captured, so they are done here.
            stream.wait_stream(module.current_stream())
            with module.stream(stream):
                step()
            module.current_stream().wait_stream(stream)
            if self._device.type == "cuda":
                # By default, another thread's use of the GPU would spoil the capture.
                graph, options = module.CUDAGraph(), {"capture_error_mode": "thread_local"}
            else:
                graph, options = module.XPUGraph(), {}
            with module.graph(graph, pool=self._pool, stream=stream, **options):
                result = step()

        def replay() -> Tensor:
            with torch.accelerator.device_index(index):
                graph.replay()
            return result

        return replay


def recorder_for(device: torch.device) -> Recorder | None:
    """None in the interpreter, and on XPU with a torch that has no graphs for it."""
    has_graphs = hasattr(torch.get_device_module(device), "graph_pool_handle")
    return Recorder(device) if has_graphs else None
