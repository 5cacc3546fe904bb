"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor
from torch import distributed as dist

from anybit.backends.placement import place
from anybit.engine.parallel.ranks import launched
from anybit.errors import AnybitError, InputError, first_line

SILENT_SECONDS = 300  # after which a rank counts as lost
# Were DDP the last to hold a gloo group, it would join the group's threads while holding the GIL,
# which one of them may still need to free a tensor.
_groups_kept_alive: list[object] = []


@dataclass(frozen=True)
class Ranks:
    index: int
    count: int
    device: torch.device

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """In place, in one message."""
        if self.count > 1:
            flat = torch.cat([each.detach().flatten().to(self.device) for each in tensors])
            dist.all_reduce(flat)
            for each, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                each.detach().copy_(total.view_as(each))

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        for each in tensors if self.index else ():
            each.detach().zero_()
        self.sum(tensors)


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    device = place().device
    if launched()[1] == 1:
        yield Ranks(0, 1, device)
        return
    if device.type != "cpu":
        device = place(f"{device.type}:{os.environ.get('LOCAL_RANK', 0)}").device
        torch.accelerator.set_device_index(device)
    try:
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, timeout=timedelta(seconds=SILENT_SECONDS))
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"WORLD_SIZE is set, but the ranks cannot meet ({first_line(error)}). Start the "
            "command with torchrun, or unset it."
        ) from error
    _groups_kept_alive.append(dist.group.WORLD)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), device)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise AnybitError(
            f"Another rank was lost ({first_line(error)}). Run the command again, and it will "
            "resume from its last checkpoint."
        ) from error
    finally:
        dist.destroy_process_group()
