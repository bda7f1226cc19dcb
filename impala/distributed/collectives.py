"""Several learners, or *ranks*, on torch.distributed: rank 0's words with each of the others, and their sums."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgpack
import torch
from torch import Tensor, distributed

from impala.errors import RunError
from impala.nets.all_reduce import AllReduce


class Group(AllReduce):
    """A rank that has no data takes each step all the same, and adds nothing to the sums."""

    def __init__(self, store: Any, rank: int, size: int, host: str, device: torch.device, patience: float) -> None:
        """It listens on `host`, and gives up on a rank that is silent for `patience` seconds."""
        self.rank, self.size, self.learners, self.is_broken = rank, size, size, False
        self._patience = timedelta(seconds=patience)
        gloo: Any = distributed.ProcessGroupGloo
        options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
        where = {"interface": interface} if interface and not host.startswith("127.") else {"hostname": host}
        options._devices, options._timeout = [gloo.create_device(**where)], self._patience
        with self._together():
            self._words = self._numbers = gloo(distributed.PrefixStore("gloo", store), rank, size, options)
            if device.type == "cuda":
                os.environ |= {"NCCL_SOCKET_IFNAME": "lo"} if host.startswith("127.") else {}
                nccl: Any = distributed.ProcessGroupNCCL
                self._numbers = nccl(distributed.PrefixStore("nccl", store), rank, size, self._patience)

    def sum(self, x: Tensor) -> Tensor:
        with self._together():
            self._numbers.allreduce([x if self.has_data else x.zero_()]).wait()
        return x

    def mean(self, x: Tensor) -> Tensor:
        return self.sum(x) / self.learners

    def moments(self, variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        middle, square = self.mean(torch.stack([mean.double(), mean.double().square() + variance]))
        return (square - middle.square()).clamp_(min=0).to(variance.dtype), middle.to(mean.dtype)

    def copy_from_first(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return rank 0's, given any of the same names and shapes."""
        copies = {name: tensors[name].to("cpu", copy=True).contiguous() for name in sorted(tensors)}
        with self._together():
            for copy in copies.values():
                self._words.broadcast(copy.view(-1), 0).wait()
        return copies

    def send(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(msgpack.packb(message)), dtype=torch.uint8)
        with self._together(rank):
            for part in (torch.tensor([len(data)]), data):
                self._words.send([part], rank, 0).wait(self._patience)

    def receive(self, rank: int) -> Any:
        with self._together(rank):
            self._words.recv([size := torch.tensor([0])], rank, 0).wait(self._patience)
            self._words.recv([data := torch.empty(int(size), dtype=torch.uint8)], rank, 0).wait(self._patience)
        return msgpack.unpackb(data.numpy().data)

    @contextlib.contextmanager
    def _together(self, rank: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.is_broken, who = True, "another learner" if rank is None else f"learner {rank}"
            silent = f"has been silent for {self._patience.total_seconds():g} s, so it is paused, stuck or cut off"
            what = silent if "timed out" in str(error).lower() else "has ended, or cannot be reached"
            raise RunError(f"{who} {what}; start again with the same --run to go on from the checkpoint") from error
