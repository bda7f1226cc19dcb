"""When an actor that has failed gets new envs, and when it is given up. Hosts and `--serial` share these rules."""

import hashlib

from impala.system import timeouts
from impala.wire.messages import Failure

MAX_FAILURES = 4  # In a row, with no unroll between them.
RARE_UNROLLS = 100  # A fault that comes back within this many unrolls is not an accident.
CLOSING_SECONDS = 30.0  # An actor has this long to close all its envs.
STARTUP_SECONDS = 60.0  # An actor has this long to start, on top of the restart time-out, because imports are slow.


class Restarts:
    """The failures of one actor. It is told the time."""

    def __init__(self) -> None:
        self.final_failure: Failure | None = None  # It is set once the actor is given up.
        self._failures = 0  # In a row.
        self._start_at = 0.0
        self._unrolls_until_excused = 1  # After these, being unfit is taken for an accident.

    def may_start(self, now: float) -> bool:
        return self.final_failure is None and now >= self._start_at

    def note_unroll(self) -> None:
        self._failures = 0
        self._unrolls_until_excused -= 1

    def note_failure(self, failure: Failure, now: float) -> Failure:
        """Return the failure as it should be reported, which is as `crashed` if it is one too many.

        An env that has played well is not unfit because it once returns None or calls exit(), so it is restarted.
        """
        if failure.verdict == "unfit" and self._unrolls_until_excused <= 0:
            failure = failure.model_copy(update={"verdict": "restarting"})
            self._unrolls_until_excused = RARE_UNROLLS
        self._failures += 1
        self._start_at = now + timeouts.FIRST_BACKOFF * 2 ** (self._failures - 1)
        if failure.verdict == "restarting" and self._failures >= MAX_FAILURES:
            failure = failure.model_copy(update={"verdict": "crashed"})
        if failure.verdict != "restarting":
            self.final_failure = failure
        return failure


def seed_for_start(seed: int, index: int, start: int) -> int:
    """Return a seed for one start of one actor, so that new envs do not replay the games that led to a failure."""
    digest = hashlib.sha256(f"{seed} {index} {start}".encode()).digest()
    return int.from_bytes(digest[:7])


def stuck(index: int, timeout: float) -> Failure:
    text = f"it made no step for {timeout:g} s; for a slow env, raise --fleet.restart-timeout"
    return Failure(actor=index, text=text, verdict="restarting")
