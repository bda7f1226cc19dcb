"""The ways in which the other ranks get started, and are told where rank 0's rendezvous is."""

from impala.distributed.rendezvous import WRONG_TOKEN
from impala.distributed.torchrun import Torchrun
from impala.distributed.worker_command import worker_command
from impala.errors import RunError, UsageError
from impala.system.processes import Child
from impala.wire.address import Address


class Launcher:
    """This base class does nothing, which suits ranks that Ray's driver starts and watches."""

    def __init__(self, size: int, local_size: int) -> None:
        self.size = size
        self.local_size = local_size  # The ranks on this machine, rank 0 among them.

    @property
    def is_one_machine(self) -> bool:
        return self.local_size == self.size

    def start(self, port: int, token: str | None) -> None:
        """Have the other ranks call at this port."""

    def check(self) -> None:
        """Raise if a rank is known never to come."""

    def close(self, grace: float) -> None:
        """Give the ranks `grace` seconds to end by themselves."""


class LocalLauncher(Launcher):
    """Starts the other ranks as children of this process."""

    def __init__(self, size: int) -> None:
        super().__init__(size, local_size=size)
        self._children: dict[int, Child] = {}

    def start(self, port: int, token: str | None) -> None:
        for rank in range(1, self.size):
            self._children[rank] = Child(worker_command(Address("127.0.0.1", port), rank, gpu=rank), token)

    def check(self) -> None:
        for rank, child in self._children.items():
            if child.exit_code() is not None:
                raise RunError(f"learner {rank} has ended; any error is above")

    def close(self, grace: float) -> None:
        for child in self._children.values():
            child.close(grace=grace)


class TorchrunLauncher(Launcher):
    """torchrun has started the other ranks already, and they wait to hear of the port."""

    def __init__(self, torchrun: Torchrun) -> None:
        super().__init__(torchrun.size, torchrun.local_size)
        self._torchrun = torchrun
        self._has_announced = False

    def start(self, port: int, token: str | None) -> None:
        self._torchrun.announce(port)
        self._has_announced = True

    def check(self) -> None:
        if self._torchrun.has_wrong_token():
            raise UsageError(f"another learner cannot start: {WRONG_TOKEN}")

    def close(self, grace: float) -> None:
        if not self._has_announced:
            self._torchrun.announce(None)


def require_private_network(is_needed: bool, is_private: bool) -> None:
    """Refuse to put ranks on several machines unless the user has said that the network between them is private."""
    if is_needed and not is_private:
        raise UsageError(
            "learners on several machines exchange weights and gradients unencrypted, so anyone on their network could "
            "read or change them; if only machines that you trust can reach that network, say --private-network"
        )
