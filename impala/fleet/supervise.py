"""Keeps the process that supplies a learner's actors running."""

import contextlib
import threading
import time
from collections.abc import Iterator

from impala.actor.host import CLOSING_SECONDS, supervised_command
from impala.errors import RunError, UsageError
from impala.fleet.feed import FleetFeed
from impala.system.processes import Child
from impala.wire.address import Address

_MAX_QUICK_RESTARTS = 3
_QUICK_SECONDS = 10.0


def local_actors(learner: Address, count: int) -> list[str]:
    return [*supervised_command(learner, count, "local"), "--quiet"]


@contextlib.contextmanager
def kept_running(arguments: list[str], token: str, feed: FleetFeed) -> Iterator[None]:
    done = threading.Event()

    def supervise() -> None:
        quick_ends = 0
        while not done.is_set():
            began, host = time.monotonic(), Child(arguments, token)
            while (code := host.exit_code()) is None and not done.wait(0.2):
                pass
            host.terminate()
            host.close(grace=CLOSING_SECONDS + 1)
            quick_ends = quick_ends + 1 if time.monotonic() - began < _QUICK_SECONDS else 0
            if code in (1, 2) or quick_ends > _MAX_QUICK_RESTARTS:
                done.wait(1)  # The actors' own account may be on its way, and says more.
                feed.fail((UsageError if code == 2 else RunError)("the actors cannot go on; their errors are above"))
                return

    thread = threading.Thread(target=supervise, name="impala-actors", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
