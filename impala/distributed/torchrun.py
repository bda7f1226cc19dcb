"""What torchrun tells the processes that it starts, and the little that they pass through its store.

Anyone who can reach torchrun's store can read and write it. So it holds only the port of rank 0's rendezvous, which is
useless without the token, and a note from any rank that lacks the token.
"""

import os
from dataclasses import dataclass
from functools import cached_property

from torch import distributed

from impala.distributed.rendezvous import PATIENCE
from impala.errors import RunError, UsageError
from impala.wire.address import Address
from impala.wire.keys import find_token

_PORT_KEY = "port"
_REFUSED_KEY = "refused"


@dataclass(frozen=True)
class Torchrun:
    rank: int
    size: int
    local_rank: int  # Among the ranks on this machine.
    local_size: int
    leader_host: str

    def announce(self, port: int | None) -> None:
        """Tell the other ranks the port of the rendezvous, or None if there is nothing for them to do."""
        self._store.set(_PORT_KEY, str(port or 0))

    def wait_for_leader(self) -> Address | None:
        """Return the address of the rendezvous, or None if the run was refused or is over already."""
        try:
            port = int(self._store.get(_PORT_KEY))
        except (RuntimeError, ValueError):
            raise RunError("the first learner has ended before it gave this one its work") from None
        return Address(self.leader_host, port) if port else None

    def report_wrong_token(self) -> None:
        self._store.set(_REFUSED_KEY, str(self.rank))

    def has_wrong_token(self) -> bool:
        """Say whether any rank has reported that its token was refused."""
        return bool(self._store.check([_REFUSED_KEY]))

    @cached_property
    def _store(self) -> distributed.Store:
        store, _, _ = next(distributed.rendezvous("env://", timeout=PATIENCE))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # The store outlives a restart of the ranks.
        return distributed.PrefixStore(f"impala-{attempt}", store)


def find_torchrun(learners: int) -> Torchrun | None:
    """Return this process's place, if torchrun has started it as one of several learners."""
    if learners == 1 or not distributed.is_torchelastic_launched():
        return None
    size = int(os.environ["WORLD_SIZE"])
    if size != learners:
        raise UsageError(f"torchrun has started {size} processes; say --learners {size}")
    return Torchrun(
        rank=int(os.environ["RANK"]),
        size=size,
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        leader_host=os.environ["MASTER_ADDR"],
    )


def shared_token() -> str:
    """Return the user's own token, under which the ranks of `impala train` meet.

    A new token for each run would not do, because torchrun has no safe way to pass it to the other ranks.
    """
    token = find_token(token_file=None, insecure=False).value
    assert token is not None
    return token
