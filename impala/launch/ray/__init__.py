"""Actors on a Ray cluster. Ray only places and restarts them: unrolls and weights still travel over ZeroMQ.

The learner never imports Ray, because Ray ends any process that loses its cluster. A child process, the driver in
`__main__`, does. Ray never sees the run's settings, which reach actors and ranks over their own encrypted links.
"""

import socket
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from impala.errors import UsageError
from impala.launch.ray.shipping import files_to_ship, user_code
from impala.system.plugins import require
from impala.wire.address import Address

_RAY_PORT = 6379
_CONNECT_SECONDS = 5.0


class RankRequest(BaseModel):
    """Asks the driver to start every rank but rank 0."""

    rendezvous_port: int
    use_gpus: bool


class DriverRequest(BaseModel):
    """The driver's one argument. Any user of the machine can read it, so it must hold no secret."""

    cluster: str
    port: int  # On which rank 0 listens for actors.
    actors: int
    learners: int
    ranks: RankRequest | None
    code: list[Path]


class Cluster(NamedTuple):
    address: str  # As `ray.init` takes it.

    @classmethod
    def find(cls, text: str) -> Self:
        """Check what a user gave as --ray. Ray itself would retry a wrong address for minutes."""
        require("ray", "ray", load=False)
        word = text.strip().lower()
        if word in ("local", "auto"):
            return cls(word)
        if word.startswith(("ray://", "http://", "https://")):
            raise UsageError(f"--ray {text!r}: the learner must run on a node of the cluster; there, use --ray auto")
        address = Address.parse(text, usual_port=_RAY_PORT)
        try:
            socket.create_connection(address, _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            remedy = "give the address that `ray start --head` printed, or auto, or local"
            raise UsageError(f"no Ray cluster answers at {address}: {error}; {remedy}") from None
        return cls(str(address))

    @property
    def is_private(self) -> bool:
        """Whether the command starts a cluster of its own, on this machine alone."""
        return self.address == "local"

    @property
    def listen(self) -> Address:
        """Where a learner must listen for the cluster's actors to reach it."""
        return Address("127.0.0.1" if self.is_private else "0.0.0.0", 0)

    def code(self) -> list[Path]:
        """List the code that must travel to the nodes. Call it once the user's env and model have been imported."""
        if self.is_private:
            return []
        code = user_code()
        files_to_ship(code)  # It raises if there is too much, which is better now than in the driver.
        return code

    def command(self, port: int, actors: int, learners: int, ranks: RankRequest | None) -> list[str]:
        """Return the arguments for `Child` that start the driver."""
        request = DriverRequest(
            cluster=self.address, port=port, actors=actors, learners=learners, ranks=ranks, code=self.code()
        )
        return ["impala.launch.ray", request.model_dump_json()]
