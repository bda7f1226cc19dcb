"""The host's side of the protocol: it passes messages between one connection to a learner and the actor processes."""

import logging
import textwrap
import time
from collections.abc import Sequence

import psutil

from impala.actor.channel import SharedWeights
from impala.actor.process import ActorProcess
from impala.errors import RunError, UsageError
from impala.system import timeouts
from impala.system.text import printable
from impala.system.throttle import ThrottledLog
from impala.wire import messages as wire
from impala.wire.address import Address
from impala.wire.client import Link, LinkLost

log = logging.getLogger(__name__)

_DOWNLOAD_TIMEOUTS = 6  # A download shows no sign of life until it is complete, so it gets this many time-outs.


def heartbeat_interval(timeout: float, has_work: bool) -> float:
    """Most of a large fleet is waiting for its turn, and needs only to show that it is there."""
    if has_work:
        return min(timeouts.HEARTBEAT_EVERY, timeout / 5)
    return timeout / 3


class Relay:
    """Its methods raise LinkLost if the host should connect again, and UsageError or RunError if it should leave."""

    def __init__(
        self, link: Link, learner: Address, host_id: str, actors: Sequence[ActorProcess], shared: SharedWeights
    ) -> None:
        self.welcome: wire.Welcome | None = None
        self.run_is_over = False
        self._link = link
        self._learner = learner
        self._host_id = host_id
        self._actors = actors
        self._shared = shared
        self._version = -1  # Of the last weights that came on this connection.
        self._heartbeat_at = 0.0
        self._had_weights_at = time.monotonic()  # When no actor was last waiting for weights.
        self._log = ThrottledLog()

    def from_learner(self, message: wire.Message, payload: bytes) -> None:
        match message:
            case wire.Welcome():
                self._on_welcome(message)
            case wire.Weights():
                self._shared.write(message.version, payload)
                self._version = message.version
                self._had_weights_at = time.monotonic()
                self._link.send(wire.Fetch(host=self._host_id))
            case wire.Grant() if message.actor < len(self._actors):
                self._actors[message.actor].grant(message)
            case wire.Failure() if message.actor < len(self._actors):
                self._link.send(self._actors[message.actor].fail(message, time.monotonic()))
            case wire.Refusal(remedy="leave"):
                raise UsageError(f"the learner at {self._learner} refused this actor: {message.text}")
            case wire.Refusal(remedy="rejoin"):
                raise LinkLost("it had given this actor up")
            case wire.Refusal():
                self._log.write(logging.WARNING, "refusal", f"the learner refused {message.text}")
            case wire.Goodbye():
                log.info("the run is over")
                self.run_is_over = True

    def from_actors(self, now: float) -> None:
        """Look after the actors, and send the learner their deliveries, their failures and a heartbeat if it is due."""
        if self.welcome is None:
            return
        for actor in self._actors:
            for message, payload in actor.poll(self._version, now):
                self._forward(message, payload)
        self._check_actors_remain()
        self._send_heartbeat_if_due(self.welcome.timeout, now)
        self._check_weights_arrive(self.welcome.timeout, now)

    def _on_welcome(self, welcome: wire.Welcome) -> None:
        self.welcome = welcome
        for actor in self._actors:
            actor.assign(welcome)
            if actor.final_failure:
                self._link.send(actor.final_failure)
        self._link.send(wire.Fetch(host=self._host_id))
        log.info("joined the learner at %s as %s", self._learner, ", ".join(welcome.names))

    def _forward(self, message: wire.Message, payload: bytes) -> None:
        if isinstance(message, wire.Ack):
            self._heartbeat_at = 0.0  # A heartbeat goes at once, to tell the learner that the actor is ready.
            return
        self._link.send(message, payload)
        if isinstance(message, wire.Failure) and message.verdict == "restarting":
            quoted = textwrap.indent(printable(message.text).strip(), "  | ")
            self._log.write(logging.WARNING, "failure", f"an actor failed and will restart:\n{quoted}")

    def _check_actors_remain(self) -> None:
        failures = [actor.final_failure for actor in self._actors if actor.final_failure]
        if len(failures) < len(self._actors):
            return
        last = failures[-1]
        if last.verdict == "crashed":
            raise RunError(f"every actor keeps failing; the last with:\n{last.text.strip()}")
        raise UsageError(f"cannot play this run: {last.text}")

    def _send_heartbeat_if_due(self, timeout: float, now: float) -> None:
        has_work = any(actor.has_work for actor in self._actors)
        if now - self._heartbeat_at < heartbeat_interval(timeout, has_work):
            return
        self._heartbeat_at = now
        pulses = [actor.pulse(now) for actor in self._actors]
        self._link.send(wire.Heartbeat(actors=pulses, load=psutil.cpu_percent() / 100))

    def _check_weights_arrive(self, timeout: float, now: float) -> None:
        if not any(actor.awaits_weights for actor in self._actors):
            self._had_weights_at = now
        elif now - self._had_weights_at > _DOWNLOAD_TIMEOUTS * timeout:
            raise LinkLost("its weights do not arrive; on a slow link, raise --fleet.timeout on the learner")
