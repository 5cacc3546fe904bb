"""The processes that share a model, and all that passes between them through torch.distributed."""

import atexit
import json
import os
import socket
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anybit.accelerator.choice import requested_accelerator
from anybit.accelerator.devices import accelerator_of
from anybit.engine.config import EngineConfig
from anybit.errors import AnybitError, InputError, first_line
from anybit.models.partition import Partition

# Ranks may be this far apart while they load, since one may have a model to download.
_LOADING = timedelta(minutes=30)
_HEAD_BYTES = 1024  # most messages fit, and so take one broadcast


class LostRankError(AnybitError):
    pass


def launched() -> tuple[int, int]:
    """This process's rank, and how many were started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def checksum(value: Any) -> int:
    """For ranks to compare what they were given."""
    text = json.dumps(
        value, skipkeys=True, default=lambda each: each.tolist() if hasattr(each, "tolist") else 0
    )
    return zlib.crc32(text.encode())


class Ranks:
    """Neighbouring ranks, which torchrun puts on one machine, form a stage.

    Messages are JSON, so that nothing from the network is unpickled.
    """

    def __init__(self, config: EngineConfig) -> None:
        if not dist.is_available():
            raise InputError("This build of torch has no torch.distributed. Install one that has.")
        self.rank, self.size = launched()
        self.parts = parts = config.tensor_parallel
        self.partition = Partition(
            self.rank % parts, parts, self.rank // parts, config.pipeline_parallel
        )
        self.backend = "gloo"
        self._seconds = config.rank_timeout_seconds
        self._groups: dict[str, Any] = {}  # nothing else may hold them: see `leave`
        _choose_card(config.device)
        try:
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=_LOADING)
                atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
            self._make_group("loading", "gloo", _LOADING)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The ranks cannot meet: {first_line(error)}. Start them with torchrun."
            ) from error

    def collect(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If it fails on one, it fails on all."""
        failure = None
        try:
            report = {"result": action()}
        except Exception as error:
            failure, report = error, {"error": first_line(error)}
        own = _encoded(report)
        with self._watched():
            longest = torch.tensor([len(own)], device="cpu")
            dist.all_reduce(longest, dist.ReduceOp.MAX, self._groups["loading"])
            own = _encoded(report, int(longest))
            pieces = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(pieces, own, self._groups["loading"])
        if failure:
            raise failure
        reports = list(map(_decoded, pieces))
        for rank, each in enumerate(reports):
            if "error" in each:
                raise AnybitError(f"Rank {rank} cannot load the model. {each['error']}")
        return [each["result"] for each in reports]

    def connect(self, device: torch.device) -> int:
        """Makes the groups that steps use. Returns how many ranks share this device."""
        card = device.type in ("cuda", "xpu")
        identity = card and torch.get_device_module(device).get_device_properties(device).uuid
        places = self.collect(lambda: [socket.gethostname(), device.type, str(identity)])
        if len(kinds := sorted({each[1] for each in places})) > 1:
            raise InputError(f"The ranks chose {' and '.join(kinds)}. Set the same device on all.")
        if card and len(set(map(tuple, places))) == self.size:  # NCCL needs a card for each rank
            self.backend = accelerator_of(device.type, "").distributed_backend
        timeout = timedelta(seconds=self._seconds)
        with self._watched():
            self._make_group("control", "gloo", timeout)
            self._make_group("ring", self.backend, timeout)
            for first in range(0, self.size, self.parts):  # every rank must make every group
                self._make_group("stage", self.backend, timeout, range(first, first + self.parts))
        return places.count(places[self.rank])

    @property
    def were_destroyed(self) -> bool:
        """By the user's script, which ends every group with its own."""
        return not dist.is_initialized()

    def leave(self) -> None:
        """A group's threads and sockets last until its last reference goes."""
        for group in self._groups.values():
            with suppress(RuntimeError, ValueError, AssertionError):  # the user's script may have
                dist.destroy_process_group(group)
        self._groups.clear()

    def broadcast(self, message: Any = None) -> Any:
        """Returns rank 0's message. It is sent behind its length."""
        data = json.dumps(message, separators=(",", ":")).encode()
        data = len(data).to_bytes(8) + data
        head = _tensor(data[:_HEAD_BYTES].ljust(_HEAD_BYTES))
        with self._watched():
            dist.broadcast(head, 0, self._groups["control"])
            start = head.numpy().tobytes()
            if (more := int.from_bytes(start[:8]) + 8 - _HEAD_BYTES) > 0:
                rest = _tensor(data[_HEAD_BYTES:].ljust(more))
                dist.broadcast(rest, 0, self._groups["control"])
                start += rest.numpy().tobytes()
        return message if self.rank == 0 else json.loads(start[8:])

    def broadcast_floats(self, shape: list[int], own: Tensor | None = None) -> Tensor:
        """Returns rank 0's, on the CPU."""
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        if own is not None:
            values.copy_(own.detach())
        with self._watched():
            dist.broadcast(values, 0, self._groups["control"])
        return values

    def barrier(self) -> None:
        with self._watched():
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self._groups["control"])

    def gather(self, own: Tensor, whole: Tensor) -> None:
        parts = (replace(self.partition, part=part) for part in range(self.parts))
        targets = whole.split([len(each.rows(whole.shape[1])) for each in parts], 1)
        widest = max(each.shape[1] for each in targets)
        mine = self._carried(torch.nn.functional.pad(own, (0, widest - own.shape[1])))
        pieces = [torch.empty_like(mine) for _ in targets]
        with self._watched():
            dist.all_gather(pieces, mine, self._groups["stage"])
        for target, piece in zip(targets, pieces, strict=True):
            target.copy_(piece[:, : target.shape[1]])

    def send(self, x: Tensor, unused: Tensor) -> None:
        """To the next stage, or from the last to the first."""
        carried = self._carried(x)
        with self._watched():
            dist.send(carried, (self.rank + self.parts) % self.size, self._groups["ring"])

    def receive(self, x: Tensor) -> None:
        carried = self._carried(x)
        with self._watched():
            dist.recv(carried, (self.rank - self.parts) % self.size, self._groups["ring"])
        x.copy_(carried)

    def _carried(self, x: Tensor) -> Tensor:
        return (x.cpu() if self.backend == "gloo" else x).contiguous()

    def _make_group(
        self, name: str, backend: str, timeout: timedelta, ranks: range | None = None
    ) -> None:
        group = dist.new_group(list(ranks or range(self.size)), timeout, backend)
        if ranks is None or self.rank in ranks:
            self._groups[name] = group

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise LostRankError(
                f"Rank {self.rank} has lost another rank, which ended or was silent for "
                f"{self._seconds} s. Start all ranks again; if steps take that long, raise "
                "rank_timeout_seconds."
            ) from error


def _choose_card(device: str | None) -> None:
    """Unless the config names a card, each rank of a machine takes its own."""
    local = os.environ.get("LOCAL_RANK", "")
    if (
        (device or requested_accelerator()) in (None, "cuda", "rocm", "xpu")
        and local.isdecimal()
        and torch.accelerator.is_available()
        and (cards := torch.accelerator.device_count()) > 1
    ):
        torch.accelerator.set_device_index(int(local) % cards)


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _encoded(value: Any, size: int = 0) -> Tensor:
    return _tensor(json.dumps(value).encode().ljust(size))


def _decoded(data: Tensor) -> Any:
    return json.loads(data.numpy().tobytes())
