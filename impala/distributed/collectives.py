"""The ranks' use of torch.distributed: sums over all of them, and messages between rank 0 and each of the others."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from impala.distributed.messages import Message, decode, encode
from impala.errors import RunError
from impala.nets.all_reduce import AllReduce

_RESTART = "start again with the same --run to go on from the checkpoint"
_TAG = 0  # gloo matches sends to receives by a tag. One is enough, because messages are read in order.


class Group:
    """One rank's connections to the others. It can be handed out at once, and works once `connect` has returned.

    Messages go over the control group, which is gloo. Gradients go over the tensor group, which is NCCL on GPUs.
    Every method raises RunError if another rank has ended or has been silent for too long.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.is_working = False
        self._patience = timedelta()
        self._control_group: Any = None
        self._tensor_group: Any = None

    def connect(self, store: distributed.Store, host: str, device: torch.device, patience: float) -> None:
        """Listen on `host`, and wait for all the ranks. One that is silent for `patience` seconds counts as lost."""
        self._patience = timedelta(seconds=patience)
        with self._noticing_loss():
            self._control_group = _gloo_group(store, self.rank, self.size, host, self._patience)
            if device.type == "cuda":
                self._tensor_group = _nccl_group(store, self.rank, self.size, host, self._patience)
            else:
                self._tensor_group = self._control_group
        self.is_working = True

    def close(self) -> None:
        if self.is_working and self._tensor_group is not self._control_group:
            distributed.destroy_process_group()
        self.is_working = False

    def sum(self, x: Tensor) -> None:
        """Replace a tensor on the learner's device with its sum over the ranks."""
        with self._noticing_loss():
            self._tensor_group.allreduce([x]).wait()

    def broadcast(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return copies of rank 0's tensors. The other ranks pass any tensors of the same names and shapes."""
        copies = {name: tensors[name].to("cpu", copy=True).contiguous() for name in sorted(tensors)}
        with self._noticing_loss():
            for copy in copies.values():
                self._control_group.broadcast(copy.view(-1), 0).wait()
        return copies

    def send(self, rank: int, message: Message) -> None:
        data = torch.frombuffer(bytearray(encode(message)), dtype=torch.uint8)
        size = torch.tensor([len(data)])
        with self._noticing_loss(rank):
            self._control_group.send([size], rank, _TAG).wait(self._patience)
            self._control_group.send([data], rank, _TAG).wait(self._patience)

    def receive(self, rank: int) -> Message:
        size = torch.tensor([0])
        with self._noticing_loss(rank):
            self._control_group.recv([size], rank, _TAG).wait(self._patience)
            data = torch.empty(int(size), dtype=torch.uint8)
            self._control_group.recv([data], rank, _TAG).wait(self._patience)
        return decode(data.numpy().tobytes())

    def tell_others(self, command: Message) -> None:
        """Send a command from rank 0 to every other rank."""
        if not self.is_working:
            raise RunError(f"a learner has stopped answering; {_RESTART}")
        for rank in range(1, self.size):
            self.send(rank, command)

    def hear_others(self) -> list[Message]:
        """Return every other rank's answer to the last command, in order of rank."""
        return [self.receive(rank) for rank in range(1, self.size)]

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Mark work that all ranks do together. If this rank leaves it early, the others can hear no more commands."""
        try:
            yield
        except BaseException:
            self.is_working = False
            raise

    @contextlib.contextmanager
    def _noticing_loss(self, rank: int | None = None) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            self.is_working = False
            who = "another learner" if rank is None else f"learner {rank}"
            patience = self._patience.total_seconds()
            # gloo raises the same class for a time-out and for a closed connection, so the clock tells them apart.
            if time.monotonic() - began >= patience:
                what = f"has been silent for {patience:g} s, so it is paused, stuck or cut off"
            else:
                what = "has ended, or cannot be reached"
            raise RunError(f"{who} {what}; {_RESTART}") from error


class GroupAllReduce(AllReduce):
    """Sums gradients and statistics over the ranks. A rank with no data takes every step too, and adds zeros."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def sum(self, x: Tensor) -> Tensor:
        if not self.has_data:
            x.zero_()
        self._group.sum(x)
        return x


def is_loopback(host: str) -> bool:
    return host.startswith("127.")


def _gloo_group(store: distributed.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    if interface and not is_loopback(host):
        device = gloo.create_device(interface=interface)
    else:
        device = gloo.create_device(hostname=host)
    # Only these options let gloo be given an address. By default it listens on whatever the machine's name stands for.
    options = gloo._Options()
    options._devices = [device]
    options._timeout = timeout
    return gloo(distributed.PrefixStore("gloo", store), rank, size, options)


def _nccl_group(store: distributed.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    # By default NCCL's `wait` neither blocks nor raises, and a watchdog aborts the process when a rank is lost. With
    # blocking waits, the loss is an exception before the optimiser's step, so the run can still be saved.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    if is_loopback(host):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # The constructor of NCCL's group differs between versions of torch, and this function does not.
    distributed.init_process_group(
        "nccl",
        store=distributed.PrefixStore("nccl", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=torch.device("cuda", 0),  # A rank's own GPU is the first that it can see.
    )
    return distributed.group.WORLD
