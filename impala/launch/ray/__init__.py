"""Actors on a Ray cluster. Ray only places and restarts them: unrolls and weights still travel over ZeroMQ.

The learner never imports Ray, which ends any process that loses its cluster. A child process does: `__main__`.
"""

import socket
from pathlib import Path
from typing import NamedTuple, Self

from impala.errors import UsageError
from impala.launch.ray.shipping import files_to_ship, user_code
from impala.system.plugins import require
from impala.wire.address import Address

_RAY_PORT = 6379
_CONNECT_SECONDS = 5.0


class Cluster(NamedTuple):
    address: str  # As `ray.init` takes it.

    @classmethod
    def find(cls, text: str) -> Self:
        """Check what a user gave as --ray. Ray itself would retry a wrong address for minutes."""
        require("ray", "ray", load=False)
        if (word := text.strip().lower()) in ("local", "auto"):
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
    def listen(self) -> Address:
        return Address("127.0.0.1" if self.address == "local" else "0.0.0.0", 0)

    def code(self) -> list[Path]:
        """What travels. Call it once the user's env and model have been imported."""
        files_to_ship(code := [] if self.address == "local" else user_code())  # So that too much is refused now.
        return code

    def command(self, port: int, actors: int, learners: int, meeting: int, gpus: bool) -> list[str]:
        """The driver's arguments. `meeting` is the port for other learners to call at, or 0 if Ray starts none."""
        numbers = port, actors, learners, meeting, int(gpus)
        return ["impala.launch.ray", self.address, *map(str, (*numbers, *self.code()))]
