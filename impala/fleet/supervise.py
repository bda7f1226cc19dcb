"""Keeps the process that supplies a learner's actors running."""

import contextlib
import threading
import time
from collections.abc import Iterator

from impala.actor.host import supervised_command
from impala.actor.restarts import CLOSING_SECONDS
from impala.errors import RunError, UsageError
from impala.fleet.feed import FleetFeed
from impala.system.processes import Child
from impala.wire.address import Address

_MAX_QUICK_EXITS = 3  # In a row.
_QUICK_SECONDS = 10.0
_POLL_SECONDS = 0.2
_ERRORS_BY_EXIT_CODE: dict[int | None, type[Exception]] = {1: RunError, 2: UsageError}


def local_actors(learner: Address, count: int) -> list[str]:
    """Return the arguments of a host with `count` actors on this machine."""
    return [*supervised_command(learner, count, "local"), "--quiet"]


@contextlib.contextmanager
def kept_running(arguments: list[str], token: str, feed: FleetFeed) -> Iterator[None]:
    """Run a child process, and start it again if it is killed. If it ends with an error, make the feed fail."""
    done = threading.Event()
    thread = threading.Thread(target=_supervise, args=(arguments, token, feed, done), name="impala-actors", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _supervise(arguments: list[str], token: str, feed: FleetFeed, done: threading.Event) -> None:
    quick_exits = 0
    while not done.is_set():
        began = time.monotonic()
        code = _run_child(arguments, token, done)
        if time.monotonic() - began < _QUICK_SECONDS:
            quick_exits += 1
        else:
            quick_exits = 0

        if code in _ERRORS_BY_EXIT_CODE or quick_exits > _MAX_QUICK_EXITS:
            done.wait(1)  # The actors' own report may be on its way, and it says more.
            error_type = _ERRORS_BY_EXIT_CODE.get(code, RunError)
            feed.fail(error_type("the actors cannot go on; their errors are above"))
            return


def _run_child(arguments: list[str], token: str, done: threading.Event) -> int | None:
    """Return the child's exit code, or None if it had to be stopped because `done` was set."""
    child = Child(arguments, token)
    code = child.exit_code()
    while code is None and not done.wait(_POLL_SECONDS):
        code = child.exit_code()
    child.terminate()
    child.close(grace=CLOSING_SECONDS + 1)
    return code
