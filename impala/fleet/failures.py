"""What becomes of an actor that fails, or whose unrolls are refused."""

import logging
import textwrap

from impala.errors import RunError
from impala.fleet.connections import Peers
from impala.fleet.records import ActorRecord
from impala.fleet.registry import Roster
from impala.system.text import printable
from impala.system.throttle import ThrottledLog
from impala.wire.messages import BadMessage, Failure

_BAD_UNROLLS_A_RESTART = 5  # In a row; fresh envs may cure it.
_MAX_BAD_UNROLLS = 20
_NEWS = {
    "unfit": "refused {}, which cannot play this run",
    "restarting": "{} failed and will restart",
    "crashed": "{} keeps failing and has stopped",
}


class Failures:
    def __init__(self, peers: Peers, roster: Roster) -> None:
        self._peers = peers
        self._roster = roster
        self._log = ThrottledLog()

    def note(self, actor: ActorRecord, failure: Failure, now: float) -> None:
        text = printable(failure.text).strip() or "no reason was given"
        # Marked line by line, so that another machine's words cannot pass for the learner's.
        quoted = textwrap.indent(text, "  | ", lambda _: True)
        self._log.write(logging.WARNING, failure.verdict, f"{_NEWS[failure.verdict].format(actor.name)}:\n{quoted}")
        self._roster.suspend(actor, "restarting" if failure.verdict == "restarting" else "failed", now)
        if failure.verdict == "unfit":
            self._peers.refused["unfit"] += 1
        elif not any(other.alive for other in self._roster.actors.values()):
            raise RunError(f"every actor has failed; the last, {actor.name}, with: {text.splitlines()[-1]}")

    def refuse_unroll(self, actor: ActorRecord, bad: BadMessage, now: float) -> None:
        actor.bad_unrolls += 1
        if actor.bad_unrolls % _BAD_UNROLLS_A_RESTART == 0 and self._roster.has(actor.host):
            text = f"{actor.bad_unrolls} unrolls in a row were refused: {bad}"
            hopeless = actor.bad_unrolls >= _MAX_BAD_UNROLLS
            order = Failure(actor=actor.index, text=text, verdict="crashed" if hopeless else "restarting")
            self._peers.send(actor.host, order, now)
        peer = actor.host.peer if self._roster.has(actor.host) else None
        self._peers.refuse(peer, BadMessage(bad.cause, f"an unroll of {actor.name}: {bad}"))
