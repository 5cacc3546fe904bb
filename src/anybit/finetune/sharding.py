"""Shards a model's frozen weights with FSDP2, in their packed form."""

from typing import Any

import torch
from torch import Tensor, nn

from anybit.nn.convert import mixed_class
from anybit.quantization.statistics.blockwise import find_blocks
from anybit.tensor import QuantizedTensor


class _Packed(nn.Module):
    """A quantized layer whose parameter is its bytes, which FSDP can cut and join like any."""

    packed: Tensor
    _spec_json: str
    _dtype: torch.dtype

    @property
    def weight(self) -> QuantizedTensor:
        return QuantizedTensor(self.packed, self._spec_json, self._dtype)


def shard_frozen(model: nn.Module, device: torch.device) -> None:
    """Moves one block at a time to the device. Trained parameters stay whole on every rank."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    trained = {each for each in model.parameters() if each.requires_grad}
    for parameter in trained:
        parameter.data = parameter.data.to(device)
    for block in [*find_blocks(model), model]:
        _expose_bytes(block, device)
        fully_shard(block, mesh=mesh, ignored_params=trained)


def _expose_bytes(block: nn.Module, device: torch.device) -> None:
    exposed: dict[int, tuple[nn.Parameter, Tensor]] = {}  # so that tied layers stay tied
    for layer in block.modules():
        if isinstance(weight := layer._parameters.get("weight"), QuantizedTensor):
            if id(weight) not in exposed:
                moved: Any = weight.to(device)
                exposed[id(weight)] = nn.Parameter(moved._packed, requires_grad=False), weight
            del layer._parameters["weight"]
            layer.register_parameter("packed", exposed[id(weight)][0])
            vars(layer).update(_spec_json=weight._spec_json, _dtype=weight.dtype)
            layer.__class__ = mixed_class(type(layer), _Packed)
