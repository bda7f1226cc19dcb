"""What the learner does about an actor that fails, or whose unrolls it refuses. Both feeds follow these rules."""

import logging
import textwrap
from collections import Counter

from impala.errors import RunError, UsageError
from impala.system.text import printable
from impala.system.throttle import ThrottledLog
from impala.wire.messages import BadMessage, Failure, Verdict

_BAD_UNROLLS_PER_RESTART = 5  # In a row. Fresh envs may cure the fault.
_MAX_BAD_UNROLLS = 20  # In a row, after which the actor is given up.

_HEADLINES: dict[Verdict, str] = {
    "unfit": "refused {}, which cannot play this run",
    "restarting": "{} failed and will restart",
    "crashed": "{} keeps failing and has stopped",
}


class Failures:
    """Logs the failures of actors, and counts each one's bad unrolls. It knows actors by name."""

    def __init__(self) -> None:
        self._bad_unrolls: Counter[str] = Counter()  # In a row.
        self._log = ThrottledLog()

    def report(self, name: str, failure: Failure) -> None:
        """Log a failure. Raises UsageError if it shows that no actor could play the env."""
        if failure.verdict == "unsupported":
            raise UsageError(_reason(failure))
        # Every line is marked, so that another machine's words cannot pass for the learner's.
        quoted = textwrap.indent(_reason(failure), "  | ", lambda _: True)
        headline = _HEADLINES[failure.verdict].format(name)
        self._log.write(logging.WARNING, failure.verdict, f"{headline}:\n{quoted}")

    def forget_bad_unrolls(self, name: str) -> None:
        self._bad_unrolls.pop(name, None)

    def note_bad_unroll(self, name: str, index: int, bad: BadMessage) -> Failure | None:
        """Count a refused unroll. Return an order to end the actor's envs, if it has come to that."""
        self._bad_unrolls[name] += 1
        count = self._bad_unrolls[name]
        if count % _BAD_UNROLLS_PER_RESTART:
            return None
        verdict: Verdict = "crashed" if count >= _MAX_BAD_UNROLLS else "restarting"
        return Failure(actor=index, text=f"{count} unrolls in a row were refused: {bad}", verdict=verdict)


def no_actor_is_left(name: str, failure: Failure) -> RunError:
    """Return the error that ends a run whose last actor has been given up."""
    last_line = _reason(failure).splitlines()[-1]
    return RunError(f"every actor has failed; the last, {name}, with: {last_line}")


def _reason(failure: Failure) -> str:
    return printable(failure.text).strip() or "no reason was given"
