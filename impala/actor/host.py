"""What `impala actor` runs: one link to the learner, shared by several actor processes.

It never imports torch or an env. So it is small, and goes on showing signs of life whatever an env does.
"""

import itertools
import logging
import secrets
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import psutil

from impala.actor.channel import SharedWeights
from impala.actor.process import ActorProcess
from impala.errors import RunError, UsageError
from impala.system import timeouts
from impala.system.text import printable, safe_name
from impala.system.throttle import ThrottledLog
from impala.wire import messages as wire
from impala.wire.address import Address
from impala.wire.client import Link, LinkLost

log = logging.getLogger(__name__)

CLOSING_SECONDS = 30.0  # For an actor to close all its envs, once it has ended its step, which may take this long:
_LAST_STEP_SECONDS = 2.0
_TICK = 0.1  # Seconds.
_FIRST_TIMEOUT = 10.0  # Until a learner says otherwise.
_MAX_REJECTIONS = 3  # One alone could be a learner that was just then stopping.
_DOWNLOAD_TIMEOUTS = 6  # A download shows no sign of life until it is complete, so it is given longer.


class HostOptions(NamedTuple):
    address: Address
    token: str | None
    name: str
    actors: int
    patience: float  # Seconds without a learner before giving up.


def heartbeat_interval(timeout: float, has_work: bool) -> float:
    """Most of a large fleet is waiting for its turn, and need only show that it is there."""
    return min(timeouts.HEARTBEAT_EVERY, timeout / 5) if has_work else timeout / 3


def supervised_command(learner: Address, actors: int, name: str) -> list[str]:
    """The arguments of an `impala actor` that need never give up, for it ends with the process that starts it."""
    return ["impala", "actor", f"--connect={learner}", f"--procs={actors}", f"--name={name}", "--patience=1000d"]


class Host:
    def __init__(self, options: HostOptions, is_interrupted: Callable[[], bool]) -> None:
        self._options = options
        self._is_interrupted = is_interrupted
        self._id = secrets.token_hex(8)
        self._board = SharedWeights()
        self._actors = [ActorProcess(index, self._board) for index in range(options.actors)]
        self._log = ThrottledLog()
        self._names: list[str] = []
        self._timeout = _FIRST_TIMEOUT
        self._heard_at = time.monotonic()
        self._welcomed = self._run_is_over = False
        self._protocol, self._version = wire.PROTOCOL, -1
        self._beat_at = self._supplied_at = 0.0

    def run(self) -> None:
        """Play until the run is over or a signal comes, reconnecting whenever the learner is lost."""
        try:
            self._keep_connected()
        finally:
            self._board.end()
            for actor in self._actors:
                actor.dismiss()
            began = time.monotonic()
            for actor in self._actors:
                actor.wait(began + _LAST_STEP_SECONDS - time.monotonic())
                actor.stop((began + CLOSING_SECONDS - time.monotonic()) * self._board.is_closing(actor.index))

    def _keep_connected(self) -> None:
        address, said = self._options.address, ""
        rejections: Counter[Address] = Counter()  # In a row, for each of the name's addresses.
        for attempt in itertools.count():
            # Each address of a name in turn, looked up anew: the learner may have moved, or have only IPv6.
            found = address.resolve()
            target = found[attempt % len(found)] if found else address
            try:
                if not found:
                    raise LinkLost("the name is unknown; check --connect")
                if door := self._converse(Link(target, self._options.token)):
                    try:
                        self._converse(Link(other := Address(door.host or target.host, door.port), self._options.token))
                    except LinkLost as lost:  # It then asks the first learner again.
                        raise LinkLost(f"it sent this actor on to {other}, and {lost}") from None
                return
            except LinkLost as lost:
                rejections[target] = rejections[target] + 1 if lost.rejected else 0
                if rejections[target] == _MAX_REJECTIONS:
                    why = "it needs a token" if self._options.token is None else "its token differs, or it has none"
                    raise UsageError(
                        f"the learner at {address} refused this actor: {why}; check --token-file"
                    ) from None
                if time.monotonic() - self._heard_at > self._options.patience:
                    raise RunError(f"no learner at {address} for {self._options.patience:g} s: {lost}") from None
                if self._welcomed or (str(lost) != said and not lost.rejected):
                    log.info("waiting for a learner at %s: %s", address, said := str(lost))
            self._welcomed = False
            time.sleep(timeouts.RECONNECT_AFTER)
            if self._is_interrupted():
                break
        return

    def _converse(self, link: Link) -> wire.Redirect | None:
        self._version, called_at, linger = -1, time.monotonic(), 0.0
        try:
            self._greet(link, wire.PROTOCOL)
            while not self._is_interrupted():
                for message, payload in link.receive():
                    self._heard_at = time.monotonic()
                    if isinstance(message, wire.Redirect):
                        return message
                    self._handle(link, message, payload)
                    if self._run_is_over:
                        return None
                now = time.monotonic()
                self._tend(link, now)
                if now - max(called_at, self._heard_at) > min(self._timeout, self._options.patience):
                    raise LinkLost("it does not answer; check the address and any firewall")
                link.wait([descriptor for actor in self._actors for descriptor in actor.descriptors], _TICK)
        except (UsageError, RunError):
            linger = 1.0  # The learner should hear why.
            raise
        else:
            if self._welcomed:
                link.send(wire.Goodbye())
                linger = 0.5
        finally:
            link.close(linger)
        return None

    def _greet(self, link: Link, protocol: int) -> None:
        self._protocol, name, count = protocol, safe_name(self._options.name), len(self._actors)
        link.send(wire.Hello(protocol=protocol, host=self._id, name=name, actors=count, had_names=self._names))

    def _handle(self, link: Link, message: wire.Message, payload: bytes) -> None:
        match message:
            case wire.Welcome():
                self._welcomed, self._names, self._timeout = True, message.names, message.timeout
                self._beat_at, self._supplied_at = 0.0, time.monotonic()
                for actor in self._actors:
                    actor.assign(message)
                    if actor.failure:
                        link.send(actor.failure)
                link.send(wire.Fetch(host=self._id))
                log.info("joined the learner at %s as %s", self._options.address, ", ".join(self._names))
            case wire.Weights():
                self._board.post(message.version, payload)
                self._version, self._supplied_at = message.version, time.monotonic()
                link.send(wire.Fetch(host=self._id))
            case wire.Grant() if message.actor < len(self._actors):
                self._actors[message.actor].grant(message)
            case wire.Failure() if message.actor < len(self._actors):
                link.send(self._actors[message.actor].fail(message.text, time.monotonic(), message.verdict))
            case wire.Refusal(remedy="leave") if "protocol" in message.text and self._protocol > wire.OLDEST_PROTOCOL:
                self._greet(link, self._protocol - 1)  # The learner may be of an earlier release.
            case wire.Refusal(remedy="leave"):
                raise UsageError(f"the learner at {self._options.address} refused this actor: {message.text}")
            case wire.Refusal(remedy="rejoin"):
                raise LinkLost("it had given this actor up")
            case wire.Refusal():
                self._log.write(logging.WARNING, "refusal", f"the learner refused {message.text}")
            case wire.Goodbye():
                log.info("the run is over")
                self._run_is_over = True

    def _tend(self, link: Link, now: float) -> None:
        if not self._welcomed:
            return
        for actor in self._actors:
            for message, payload in actor.tend(self._version, now):
                if isinstance(message, wire.Ack):
                    self._beat_at = 0.0
                    continue
                link.send(message, payload)
                if isinstance(message, wire.Failure) and message.verdict == "restarting":
                    text = textwrap.indent(printable(message.text).strip(), "  | ")
                    self._log.write(logging.WARNING, "failure", f"an actor failed and will restart:\n{text}")

        failures = [actor.failure for actor in self._actors if actor.failure]
        if len(failures) == len(self._actors):
            if failures[-1].verdict == "unfit":
                raise UsageError(f"cannot play this run: {failures[-1].text}")
            raise RunError(f"every actor keeps failing; the last with:\n{failures[-1].text.strip()}")

        has_work = any(actor.has_work for actor in self._actors)
        if now - self._beat_at >= heartbeat_interval(self._timeout, has_work):
            self._beat_at = now
            pulses = [actor.pulse(now) for actor in self._actors]
            link.send(wire.Heartbeat(actors=pulses, load=psutil.cpu_percent() / 100))
        if not any(actor.awaits_weights for actor in self._actors):
            self._supplied_at = now
        elif now - self._supplied_at > _DOWNLOAD_TIMEOUTS * self._timeout:
            raise LinkLost("its weights do not arrive; on a slow link, raise --fleet.timeout on the learner")
